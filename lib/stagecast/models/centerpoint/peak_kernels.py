"""The best peaks of each class's heatmap, as Triton kernels.

A peak is one 64-bit key: the high bits hold its logit, and the low 31 its inverted index in the heatmap. So keys are
distinct, sort as the scores do, and say where they came from. A key of 0 is no peak.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

CELL_BLOCK = 512
INDEX_MASK = tl.constexpr(2**31 - 1)


def with_strides(values: torch.Tensor) -> tuple[object, ...]:
    """A [1, channels, y, x] map as `value_at` takes it, so that a kernel can read any memory layout."""
    return values, *values.stride()[1:]


@triton.jit
def value_at(
    plane: tl.tuple, channel: tl.tensor, y: tl.tensor, x: tl.tensor, mask: tl.tensor, other: tl.tensor
) -> tl.tensor:
    values, channel_stride, y_stride, x_stride = plane
    return tl.load(values + channel * channel_stride + y * y_stride + x * x_stride, mask, other=other).to(tl.float32)


@triton.jit
def proposal_of(key: tl.tensor) -> tl.tensor:
    """The key's index in the flattened heatmap."""
    return ((key & INDEX_MASK) ^ INDEX_MASK).to(tl.int32)


@triton.jit
def _find_peaks(
    heatmap: tl.tuple, keys: tl.tensor, maxima: tl.tensor, threshold: tl.tensor, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, RADIUS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write each cell's key, and the largest key of each GROUP consecutive cells."""
    block, label = tl.program_id(0), tl.program_id(1)
    group = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    cell = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    y, x = cell // WIDTH, cell % WIDTH
    logit = value_at(heatmap, label, y, x, y < HEIGHT, float("-inf"))
    is_peak = tl.sigmoid(logit) > threshold
    for dy in tl.static_range(-RADIUS, RADIUS + 1):
        for dx in tl.static_range(-RADIUS, RADIUS + 1):
            inside = (y + dy >= 0) & (y + dy < HEIGHT) & (x + dx >= 0) & (x + dx < WIDTH)
            is_peak &= logit >= value_at(heatmap, label, y + dy, x + dx, inside, float("-inf"))
    # Negative floats get their lower bits inverted, so that the integers sort as the floats do.
    bits = logit.to(tl.int32, bitcast=True)
    ordered = (bits ^ ((bits >> 31) & INDEX_MASK)).to(tl.int64) + 2**31
    key = tl.where(is_peak & (y < HEIGHT), (ordered << 31) | ((label * HEIGHT * WIDTH + cell) ^ INDEX_MASK), 0)
    cells = tl.num_programs(0) * BLOCK
    tl.store(keys + label * cells + cell, key)
    tl.store(maxima + label * (cells // GROUP) + group, tl.max(key, 1))


@triton.jit
def _store_largest(key: tl.tensor, target: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Write the COUNT largest peaks, or all if there are fewer, in no order. Returns how many."""
    bound = tl.full((), 0, tl.int64)
    bit = tl.full((), 2**62, tl.int64)
    above = tl.sum((key > 0).to(tl.int32))
    # Bit by bit, find the bound that exactly COUNT keys reach. There is one, since keys are distinct.
    while (above > COUNT) & (bit > 0):
        reaching = tl.sum((key >= (bound | bit)).to(tl.int32))
        bound = tl.where(reaching >= COUNT, bound | bit, bound)
        above = tl.where(reaching >= COUNT, reaching, above)
        bit = bit >> 1
    chosen = key >= tl.maximum(bound, 1)
    tl.store(target + tl.cumsum(chosen.to(tl.int32), 0) - 1, key, chosen)
    return above


@triton.jit
def _best_of_class(
    keys: tl.tensor, maxima: tl.tensor, best_groups: tl.tensor, best: tl.tensor, CELLS: tl.constexpr,
    GROUPS: tl.constexpr, GROUP: tl.constexpr, COUNT: tl.constexpr, GROUP_TILE: tl.constexpr, COUNT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The best COUNT peaks lie in the COUNT groups with the largest maxima."""
    label = tl.program_id(0)
    group = tl.arange(0, GROUP_TILE)
    best_groups += label * COUNT
    found = _store_largest(tl.load(maxima + label * GROUPS + group, group < GROUPS, other=0), best_groups, COUNT)
    tl.debug_barrier()
    member = tl.arange(0, COUNT_TILE * GROUP)
    real = member // GROUP < found
    leader = proposal_of(tl.load(best_groups + member // GROUP, real, other=0)) - label * CELLS
    key = tl.load(keys + label * GROUPS * GROUP + leader // GROUP * GROUP + member % GROUP, real, other=0)
    found = _store_largest(key, best + label * COUNT, COUNT)
    slot = tl.arange(0, COUNT_TILE)
    tl.store(best + label * COUNT + slot, 0, (slot >= found) & (slot < COUNT))


def best_peaks(heatmap: torch.Tensor, threshold: float, count: int, radius: int) -> torch.Tensor:
    """[classes, count] keys, in no order. A peak passes the threshold, and no cell within `radius` is higher."""
    _, classes, height, width = heatmap.shape
    cells = height * width
    group = min(triton.next_power_of_2(math.isqrt(cells // count)), CELL_BLOCK)
    blocks = triton.cdiv(cells, CELL_BLOCK)
    groups = blocks * CELL_BLOCK // group
    group_tile, count_tile = triton.next_power_of_2(groups), triton.next_power_of_2(count)
    keys = heatmap.new_empty(classes, groups * group, dtype=torch.int64)
    maxima = keys.new_empty(classes, groups)
    best_groups = keys.new_empty(classes, count)
    best = keys.new_empty(classes, count)
    _find_peaks[(blocks, classes)](
        with_strides(heatmap), keys, maxima, float(threshold), height, width, radius, group, CELL_BLOCK
    )
    _best_of_class[(classes,)](
        keys, maxima, best_groups, best, cells, groups, group, count, group_tile, count_tile,
        num_warps=4 if count_tile * group <= 2048 else 16,
    )  # fmt: skip
    return best
