"""Functions of torch that an exporter gets wrong, written with others that it gets right.

Each has the signature of the function that it replaces, and gives NotImplemented where the exporter's own form is
right. All use only operators that TensorRT has.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stagecast.graph.export import inverse, pooling, resizing

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# Below this magnitude, adding or subtracting 1 costs more than two bits.
SMALL = 0.25
# It is in torch 2.16, and not in 2.13.
ANGLE_OF_MINUS_ZERO_IS_PI = bool(torch.tensor(-0.0).angle())


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The angle within one octant, mirrored into place. The sign of a zero picks the side, as in C."""
    y, x = _floating(input), _floating(other)
    is_steep = y.abs() > x.abs()
    shorter = torch.where(is_steep, x.abs(), y.abs())
    longer = torch.where(is_steep, y.abs(), x.abs())
    ratio = torch.where(shorter == longer, (longer > 0).to(longer.dtype), shorter / longer)  # 0 / 0 and inf / inf
    angle = torch.where(is_steep, math.pi / 2 - ratio.atan(), ratio.atan())
    angle = torch.where(signbit(x), math.pi - angle, angle)
    return torch.where(signbit(y), -angle, angle)


def signbit(input: Tensor) -> Tensor:
    """Only its reciprocal tells -0 from 0."""
    return (input < 0) | (input.reciprocal() < 0)


def angle(input: Tensor) -> Any:
    """The exporter gives 0 for -0, whatever torch itself gives."""
    if not ANGLE_OF_MINUS_ZERO_IS_PI or not input.is_floating_point():
        return NotImplemented
    result = signbit(input).to(input.dtype) * math.pi
    return torch.where(input.isnan(), input, result)


def _floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def expm1(input: Tensor) -> Tensor:
    """Near zero it is 2 t / (1 - t) with t = tanh(x / 2), which loses no digits."""
    x = _floating(input)
    half = (x.clamp(-SMALL, SMALL) / 2).tanh()
    return torch.where(x.abs() < SMALL, 2 * half / (1 - half), x.exp() - 1)


def log1p(input: Tensor) -> Tensor:
    """Near zero it is 2 atanh(x / (2 + x)). Four terms of that series are exact to float32."""
    x = _floating(input)
    small = x.clamp(-SMALL, SMALL)
    ratio = small / (2 + small)
    square = ratio * ratio
    series = ratio * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7))))
    return torch.where(x.abs() < SMALL, series, (1 + x).log())


def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.where(input > 0, input, alpha * expm1(input.clamp(max=0)))


def celu(input: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.where(input > 0, input, alpha * expm1(input.clamp(max=0) / alpha))


def selu(input: Tensor) -> Tensor:
    return SELU_SCALE * elu(input, SELU_ALPHA)


def logsigmoid(input: Tensor) -> Tensor:
    return input.clamp(max=0) - log1p((-input.abs()).exp())


def arange(*bounds: Any, **options: Any) -> Any:
    """PyTorch counts fractional steps in float64. ONNX counts in float32, and can find one more."""
    is_only_end = len(bounds) == 1 and "end" not in options
    given = {"end": bounds[0]} if is_only_end else dict(zip(_BOUNDS, bounds, strict=False))
    given |= {name: options.pop(name) for name in _BOUNDS if name in options}
    start, end, step = given.get("start", 0), given["end"], given.get("step", 1)
    are_numbers = all(type(each) in (int, float) for each in (start, end, step))
    dtype = options.pop("dtype", None) or torch.get_default_dtype()
    if not are_numbers or not dtype.is_floating_point or all(each == int(each) for each in (start, end, step)):
        return NotImplemented
    steps = torch.arange(math.ceil((end - start) / step), dtype=torch.float64, **options)
    return (steps * _float64(step) + _float64(start)).to(dtype)


_BOUNDS = ("start", "end", "step")


def _float64(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64)


def scatter_reduce(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True) -> Any:
    """ONNX has no scattered mean, and the exporter writes an assignment in its place."""
    if reduce != "mean":
        return NotImplemented
    start = input if include_self else torch.zeros_like(input)
    total = start.scatter_add(dim, index, src)
    count = torch.full_like(input, int(include_self)).scatter_add(dim, index, torch.ones_like(src))
    mean = total.div(count.clamp(min=1), rounding_mode=None if input.is_floating_point() else "floor")
    return torch.where(count > 0, mean, input)


def squeeze(input: Tensor, *dims: Any, **options: Any) -> Any:
    """PyTorch leaves an axis that is longer than 1, where ONNX fails."""
    dim = dims[0] if len(dims) == 1 else options.get("dim")
    size = input.shape[dim] if isinstance(dim, int) and input.ndim else None
    return input if isinstance(size, int) and size != 1 else NotImplemented


def _stacked(rank: int, axis: int, tensors: Sequence[Tensor]) -> Tensor:
    """vstack, hstack or dstack. The exporters would pass the tensors as an ONNX sequence, which TensorRT lacks."""
    widened = []
    for tensor in tensors:
        while tensor.ndim < rank:
            tensor = tensor.unsqueeze(0 if tensor.ndim < 2 else 2)
        widened.append(tensor)
    return torch.cat(widened, min(axis, widened[0].ndim - 1))


def _on_truth(function: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`any` or `all` of floats. The tracer would add the values up, so that 1 and -1 cancel."""
    return function(input != 0, *args, **kwargs) if input.is_floating_point() else NotImplemented


def floor_divide(input: Any, other: Any) -> Tensor:
    """The tracer rounds towards zero."""
    return torch.div(input, other, rounding_mode="floor")


def divide(input: Tensor, other: Any, rounding_mode: str | None = None) -> Any:
    """The tracer truncates through int64, which has no infinity and ends at 9e18."""
    if rounding_mode != "trunc" or not torch.result_type(input, other).is_floating_point:
        return NotImplemented
    quotient = input / other
    return torch.where(quotient < 0, quotient.ceil(), quotient.floor())


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """The tracer ignores the threshold, which at the default changes no float32."""
    if threshold >= 20:
        return NotImplemented
    return torch.where(input * beta > threshold, input, functional.softplus(input, beta))


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The tracer takes the norms before it broadcasts, and bounds their product, not each."""

    def normalized(x: Tensor) -> Tensor:
        return x / x.square().sum(dim, keepdim=True).sqrt().clamp(min=eps)

    first, second = _broadcast(x1, x2)
    return (normalized(first) * normalized(second)).sum(dim)


def _broadcast(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    return first + torch.zeros_like(second), second + torch.zeros_like(first)


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "atan2": atan2,
    "arctan2": atan2,
    "expm1": expm1,
    "special.expm1": expm1,
    "log1p": log1p,
    "special.log1p": log1p,
    "elu": elu,
    "celu": celu,
    "selu": selu,
    "logsigmoid": logsigmoid,
    "signbit": signbit,
    "angle": angle,
    "arange": arange,
    "scatter_reduce": scatter_reduce,
    "squeeze": squeeze,
    "vstack": partial(_stacked, 2, 0),
    "hstack": partial(_stacked, 1, 1),
    "dstack": partial(_stacked, 3, 2),
    "column_stack": lambda tensors: torch.cat([each if each.ndim > 1 else each.reshape(-1, 1) for each in tensors], 1),
    "data": Tensor.detach,  # both exporters take `.data` for a constant
    "inverse": inverse.inverse,
    "linalg.inv": inverse.inverse,
    "interpolate": resizing.interpolate,
    **{f"adaptive_avg_pool{axes}d": partial(pooling.adaptive_average, axes) for axes in (1, 2, 3)},
    **{f"adaptive_max_pool{axes}d": partial(pooling.adaptive_maximum, axes) for axes in (1, 2, 3)},
}
TRACING_TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "any": partial(_on_truth, torch.any),
    "all": partial(_on_truth, torch.all),
    "floor_divide": floor_divide,
    "__floordiv__": floor_divide,
    "__rfloordiv__": lambda input, other: floor_divide(other, input),
    "__ifloordiv__": lambda input, other: input.copy_(floor_divide(input, other)),
    "div": divide,
    "divide": divide,
    "softplus": softplus,
    "cosine_similarity": cosine_similarity,
}
