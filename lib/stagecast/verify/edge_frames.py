"""Inputs made from a recorded frame, on which a wrong translation or a baked-in size shows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from stagecast.errors import describe
from stagecast.model.config import ShapeRange
from stagecast.runtime.backends.signature import Profile
from stagecast.verify.comparison import Frame, Tensors

MOST_COORDINATES = 4


def recorded_frames(files: Sequence[Path], places: Sequence[int]) -> list[Frame]:
    """`places` are the frames' numbers in their source."""
    numbered = zip(places, files, strict=False)
    return [Frame(f"frame {place}", partial(safetensors.torch.load_file, path)) for place, path in numbered]


def fullest(frames: Sequence[Frame]) -> Frame:
    return max(frames, key=lambda frame: min(tensor.numel() for tensor in frame.read().values()))


def _mixed(tensor: torch.Tensor) -> torch.Tensor:
    """Every pairing of a zero, a negative zero and either sign, as `atan2` needs."""
    choice = torch.randint(4, tensor.shape, generator=torch.Generator().manual_seed(0))
    return tensor * torch.tensor([0.0, -0.0, 1.0, -1.0], dtype=tensor.dtype)[choice]


def _tied(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor reduced to two values, so that nearly every comparison is a tie."""
    if not tensor.numel():
        return tensor
    middle = tensor.nanmean()
    return torch.where(tensor > middle, tensor.max(), middle)


EDGE_VALUES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "inputs of zeros": torch.zeros_like,
    "inputs with zeros and negative zeros": _mixed,
    "inputs with ties": _tied,
    "negative inputs": lambda tensor: -tensor.abs(),
}


def with_edge_values(source: Frame) -> Iterator[Frame]:
    """The frame with its floats changed in each way of EDGE_VALUES. Integers stay, since they are often indices."""

    def changed(change: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
        return {name: change(each) if each.is_floating_point() else each for name, each in source.read().items()}

    if any(tensor.is_floating_point() for tensor in source.read().values()):
        for name, change in EDGE_VALUES.items():
            yield Frame(name, partial(changed, change), is_recorded=False)


def at_other_sizes(source: Frame, inputs: Sequence[str], profile: Profile, between: bool = False) -> Iterator[Frame]:
    """At the profile's ends and, with `between`, at an odd size inside it. The smallest comes first."""
    if not profile:
        return
    sizes = {"the smallest shape": {name: limits.min for name, limits in profile.items()}}
    if between:
        sizes["a shape inside the profile"] = {name: _odd_shape(limits) for name, limits in profile.items()}
    sizes["the largest shape"] = {name: limits.max for name, limits in profile.items()}
    for name, shapes in sizes.items():
        yield Frame(name, partial(_resized, source, inputs, shapes), is_recorded=False)


def _odd_shape(limits: ShapeRange) -> list[int]:
    """About halfway from min to opt, and odd where the range allows it."""
    axes = zip(limits.min, limits.opt, limits.max, strict=True)
    return [min((low + usual) // 2 | 1, high) for low, usual, high in axes]


def refusal(reference: Callable[[Frame], Tensors], frame: Frame) -> str | None:
    """Why the module itself cannot run a frame that was made up, if it cannot."""
    try:
        outputs = reference(frame)
    except Exception as error:  # the model's own code may fail in any way
        return f"{frame.name}: the module refuses that ({describe(error).splitlines()[0]})"
    if any(tensor.numel() and tensor.isnan().all() for tensor in outputs.values()):
        return f"{frame.name}: the module itself gives NaN for that"
    return None


def _resized(source: Frame, names: Sequence[str], shapes: Mapping[str, list[int]]) -> Tensors:
    frame = source.read()
    inputs = {name: frame[name] for name in names}
    for name, shape in shapes.items():
        inputs[name] = _more_coordinates(inputs[name], shape[0])
        for axis, size in enumerate(shape):
            present = inputs[name].shape[axis]
            if size != present:
                inputs[name] = inputs[name].index_select(axis, torch.arange(size) % present)
    return inputs


def _more_coordinates(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """Extend a list of distinct integer coordinates to `rows` with unused cells, since repeats would be invalid.

    Any other tensor is returned as it is.
    """
    is_narrow = tensor.ndim == 2 and 2 <= tensor.shape[1] <= MOST_COORDINATES
    if tensor.is_floating_point() or tensor.dtype == torch.bool or not is_narrow or not 0 < len(tensor) < rows:
        return tensor
    low = tensor.amin(dim=0).long()
    extent = (tensor.amax(dim=0) - low + 1).tolist()
    if not rows <= math.prod(extent) < 2**63 or len(tensor.unique(dim=0)) < len(tensor):
        return tensor
    strides = torch.tensor([math.prod(extent[axis + 1 :]) for axis in range(len(extent))])
    taken = ((tensor - low) * strides).sum(dim=1)
    # Spread over the whole extent, the new cells are as sparse as they can be.
    cells = torch.arange(rows) * (math.prod(extent) // rows)
    free = cells[~torch.isin(cells, taken)][: rows - len(tensor)]
    added = free[:, None] // strides % torch.tensor(extent) + low
    return torch.cat([tensor, added.to(tensor.dtype)])
