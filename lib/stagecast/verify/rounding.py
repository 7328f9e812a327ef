"""What rounding alone does to the PyTorch model. A difference of that size is no fault of a deployment.

A *draw* is one run of the model with simulated rounding errors. For fp32 the results' last bits are moved, and for
a lower precision the operands are rounded. Both work on the untouched model, so a graph's fault cannot excuse itself.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from stagecast.model.nesting import map_tensors
from stagecast.model.trees import tree_leaves

MANTISSA_BITS = {"tf32": 11, "fp16": 11, "bf16": 8, "fp8": 4}
INT8_LEVELS = 127
FEWEST_QUANTIZED_INPUTS = 16
COORDINATE_MAGNITUDE = 16
LAST_BIT = 2.0**-23
DRAWS = 4
Predictor = Callable[[dict[str, torch.Tensor]], dict[str, Any]]

_WEIGHTED = {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "addmm_", "baddbmm", "einsum"}
_OTHER_LAYERS = {"scaled_dot_product_attention", "multi_head_attention_forward", "embedding", "lstm", "gru"}
_ARITHMETIC = {"add", "sub", "mul", "div", "__add__", "__radd__", "__mul__", "__rmul__", "__sub__", "__truediv__"}
_ARITHMETIC |= {"layer_norm", "batch_norm", "group_norm", "instance_norm", "rms_norm", "softmax", "log_softmax"}
_ARITHMETIC |= {"sigmoid", "tanh", "gelu", "silu", "exp", "pow", "sum", "mean", "index_add", "add_", "__iadd__"}
# Libraries approximate these to an absolute error, which is a large relative one in their tails.
_SATURATING = {"sigmoid", "sigmoid_", "tanh", "erf", "gelu", "silu", "softplus", "mish", "elu", "expm1", "log1p"}
_SORTING = {"topk", "sort", "argsort"}


def rounded_runs(predict: Predictor, precision: str) -> Iterator[Predictor]:
    """`predict` under several draws of rounding to a precision, the cheapest first."""
    if precision == "fp32":
        yield _with_nudged_inputs(predict)
    for draw in range(DRAWS):
        mode = _NudgedResults(draw) if precision == "fp32" else _RoundedOperands(precision, draw)
        yield _within(mode, predict)


def _within(mode: TorchFunctionMode, predict: Predictor) -> Predictor:
    def run(inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
        with mode:
            return predict(inputs)

    return run


def _with_nudged_inputs(predict: Predictor) -> Predictor:
    nudge = _Nudge(seed=0, size=LAST_BIT)
    return lambda inputs: predict(map_tensors(nudge, inputs))


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided


class _Nudge:
    """Moves each value by up to `size` of itself. Whole numbers stay, since they are exact everywhere."""

    def __init__(self, seed: int, size: float) -> None:
        self._random = random.Random(seed)
        self._size = size
        # Drawing a number for each value would take longer than the model does.
        self._noise = torch.rand(100_003, generator=torch.Generator().manual_seed(seed)) * 2 - 1

    def noise_like(self, tensor: torch.Tensor) -> torch.Tensor:
        start = self._random.randrange(len(self._noise))
        end = start + tensor.numel()
        noise = self._noise.to(tensor.device).repeat(end // len(self._noise) + 1)
        return noise[start:end].view(tensor.shape).to(tensor.dtype).mul_(self._size)

    def __call__(self, value: Any) -> Any:
        if not _is_float(value):
            return value
        return torch.where(value.frac().abs() > 0, value.addcmul(value, self.noise_like(value)), value)


class _NudgedResults(TorchFunctionMode):
    """Every new float result moves in its last bits, as it does when a library sums in another order."""

    def __init__(self, draw: int) -> None:
        super().__init__()
        self._nudge = _Nudge(seed=draw + 1, size=4 * LAST_BIT)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _SORTING and args and _is_float(args[0]):
            # No library promises an order among equal values.
            jitter = self._nudge.noise_like(args[0]) * (args[0].abs().nan_to_num(posinf=0) + 1e-20)
            args = (args[0] + jitter, *args[1:])
        result = func(*args, **(kwargs or {}))
        if not _is_float(result) or any(_shares_memory(result, each) for each in args):
            return result
        if name in _SATURATING:
            return result + self._nudge.noise_like(result) / 4
        return self._nudge(result)


def _shares_memory(result: torch.Tensor, argument: Any) -> bool:
    """A view must stay one, since the model may write through it."""
    return _is_float(argument) and argument.untyped_storage().data_ptr() == result.untyped_storage().data_ptr()


class _RoundedOperands(TorchFunctionMode):
    """Every layer, and all arithmetic after one, gets its operands in a lower precision.

    Only digits are lost: nothing overflows. Results are not rounded, so an offset on an output excuses nothing.
    """

    def __init__(self, precision: str, draw: int) -> None:
        super().__init__()
        self._precision = precision
        self._shift = 1 - 0.11 * draw  # values are scaled by this before rounding, so each draw has other errors
        self._from_layers = WeakTensorKeyDictionary()  # used as a set: the tensors computed from a layer's result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_layer = name in _WEIGHTED | _OTHER_LAYERS or (name in _PRODUCTS and not _is_geometry(args))
        follows_a_layer = any(_is_float(each) and each in self._from_layers for each in tree_leaves(args))
        if name in _WEIGHTED and len(args) > 1 and self._is_quantized(args[1]):
            args = (self._quantized(args[0], per_row=False), self._quantized(args[1], per_row=True), *args[2:])
        elif is_layer or (follows_a_layer and name in _ARITHMETIC and self._precision != "tf32"):
            # What is written in place must stay the caller's tensor.
            kept = 1 if name in ("addmm_", "add_", "__iadd__") else 0
            args = (*args[:kept], *(self._rounded(each, is_layer) for each in args[kept:]))
            kwargs = {
                key: self._rounded(each, is_layer) if key != "out" else each for key, each in (kwargs or {}).items()
            }
        result = func(*args, **(kwargs or {}))
        if is_layer or follows_a_layer:
            self._from_layers.update((each, True) for each in tree_leaves(result) if _is_float(each))
        return result

    def _is_quantized(self, weight: torch.Tensor) -> bool:
        return self._precision in ("int8", "fp8") and weight[0].numel() >= FEWEST_QUANTIZED_INPUTS

    def _quantized(self, tensor: torch.Tensor, per_row: bool) -> torch.Tensor:
        if self._precision == "fp8" or not tensor.numel():
            return self._to_bits(tensor, MANTISSA_BITS["fp8"])
        first_axis = 1 if per_row else 0
        peak = tensor.abs().amax(list(range(first_axis, tensor.ndim)), keepdim=True)
        step = (peak / INT8_LEVELS / self._shift).clamp(min=1e-30)
        return (tensor / step).round_().mul_(step)

    def _rounded(self, value: Any, is_for_a_layer: bool) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._rounded(each, is_for_a_layer) for each in value)
        if not _is_float(value) or not value.numel():
            return value
        # A deployment keeps coordinates and large offsets in fp32.
        is_signal = value in self._from_layers or (is_for_a_layer and value.ndim >= 2)
        if not is_signal and value.abs().max() >= COORDINATE_MAGNITUDE:
            return value
        is_eight_bits = self._precision in ("int8", "fp8")
        return self._to_bits(value, MANTISSA_BITS["fp16" if is_eight_bits else self._precision])

    def _to_bits(self, tensor: torch.Tensor, bits: int) -> torch.Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        dropped = 24 - bits
        pattern = (tensor * self._shift).view(torch.int32)
        half_step = 0 if self._precision == "tf32" else 1 << (dropped - 1)  # tensor cores cut TF32's digits off
        rounded = pattern.add_(half_step).bitwise_and_(-1 << dropped).view(torch.float32)
        return rounded.div_(self._shift)


def _is_geometry(args: Any) -> bool:
    """A product over at most four terms is a rotation or a distance, which a deployment keeps in fp32."""
    return _is_float(args[-1]) and args[-1].ndim >= 2 and args[-1].shape[-2] <= 4
