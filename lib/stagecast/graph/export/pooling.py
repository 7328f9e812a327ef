"""Adaptive pooling that is right at every size. The exporters would keep the example's windows for all sizes.

Of `length` cells pooled to `count`, window `w` holds those from floor(w * length / count) up to
ceil((w + 1) * length / count). Pooling over several axes is pooling over one after the other.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

Size = Any  # an int, or what an exporter puts in its place


def adaptive_average(axes: int, input: torch.Tensor, output_size: Size | Sequence[Size]) -> Any:
    counts = for_each_axis(axes, output_size)
    sizes = input.shape[-axes:]
    if all(isinstance(count, int) and count == 1 for count in counts):
        is_image = axes == 2 and input.ndim == 4  # for which each exporter has one node
        return NotImplemented if is_image else input.mean(tuple(range(-axes, 0)), keepdim=True)
    is_static = all(isinstance(each, int) for each in (*sizes, *counts))
    if is_static and all(size % count == 0 for size, count in zip(sizes, counts, strict=True)):
        window = [size // count for size, count in zip(sizes, counts, strict=True)]
        return getattr(functional, f"avg_pool{axes}d")(input, window)
    return _along_each(_average, input, counts)


def adaptive_maximum(axes: int, input: torch.Tensor, output_size: Size | Sequence[Size], **_: Any) -> torch.Tensor:
    return _along_each(_maximum, input, for_each_axis(axes, output_size))


def for_each_axis(axes: int, output_size: Size | Sequence[Size]) -> list[Size]:
    return list(output_size) if isinstance(output_size, Sequence) else [output_size] * axes


def _along_each(
    resize: Callable[[torch.Tensor, int, Size], torch.Tensor], x: torch.Tensor, counts: list[Size]
) -> torch.Tensor:
    for axis, count in enumerate(counts, start=x.ndim - len(counts)):
        if count is not None:
            x = resize(x, axis, count)
    return x


def _average(x: torch.Tensor, axis: int, count: Size) -> torch.Tensor:
    """A product with a matrix that says which cells lie in which window."""
    length = x.shape[axis]
    cells, windows = torch.arange(length)[:, None], torch.arange(count)
    inside = ((cells + 1) * count > windows * length) & (cells * count < (windows + 1) * length)
    members = inside.to(x.dtype)
    last = x.ndim - 1
    return (x.transpose(axis, last) @ (members / members.sum(0))).transpose(axis, last)


def _maximum(x: torch.Tensor, axis: int, count: Size) -> torch.Tensor:
    if isinstance(count, int) and count == 1:
        return x.amax(axis, keepdim=True)
    length = x.shape[axis]
    windows = torch.arange(count)[:, None]
    first = windows * length // count
    last = ((windows + 1) * length - 1) // count
    # A window that is shorter than the longest repeats its last cell.
    cells = torch.minimum(first + torch.arange(length // count + 2), last)
    return x[(slice(None),) * axis + (cells,)].amax(axis + 1)
