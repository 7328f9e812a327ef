"""The modes of `interpolate` for which ONNX's Resize reads other cells than PyTorch.

To find the nearest cell, PyTorch multiplies by a ratio in float32. Resize divides by its inverse, and where the
exact position is a whole number the two can round to different sides of it.
"""

import math
from typing import Any

import numpy as np
import torch

from stagecast.graph.export.pooling import Size, adaptive_average, for_each_axis

NEAREST_OFFSETS = {"nearest": 0.0, "nearest-exact": 0.5}


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    recompute_scale_factor: bool | None = None,
    **_: Any,
) -> Any:
    if mode != "area" and mode not in NEAREST_OFFSETS:
        return NotImplemented
    lengths = input.shape[2:]
    factors = for_each_axis(len(lengths), scale_factor)
    if mode == "nearest" and all(map(_is_power_of_two, factors)) and not recompute_scale_factor:
        return NotImplemented
    counts = list(map(_scaled, lengths, factors)) if size is None else for_each_axis(len(lengths), size)
    if mode == "area":
        return adaptive_average(len(lengths), input, counts)
    if mode == "nearest" and size is not None and all(map(_repeats_evenly, lengths, counts)):
        return NotImplemented
    zero = torch.zeros(())  # added to a size, it makes a float32 tensor of it under either exporter
    for axis, (length, count, factor) in enumerate(zip(lengths, counts, factors, strict=True), start=2):
        ratio = (zero + length) / (zero + count) if factor is None or recompute_scale_factor else 1 / factor
        cells = (torch.arange(count) + NEAREST_OFFSETS[mode]) * ratio
        input = input.index_select(axis, torch.minimum(cells, zero + length - 1).long())
    return input


def _is_power_of_two(factor: Any) -> bool:
    return isinstance(factor, int | float) and math.log2(factor).is_integer()


def _scaled(length: Size, factor: float) -> Size:
    size = length * factor
    return size.long() if isinstance(size, torch.Tensor) else torch.sym_int(size)


def _repeats_evenly(length: Size, count: Size) -> bool:
    """Whether PyTorch repeats each cell equally often, as Resize does, despite its rounding in float32."""
    if not isinstance(length, int) or not isinstance(count, int) or count % length:
        return False
    cells = np.arange(count, dtype=np.float32) * (np.float32(length) / np.float32(count))
    return np.array_equal(np.floor(cells), np.arange(count) // (count // length))
