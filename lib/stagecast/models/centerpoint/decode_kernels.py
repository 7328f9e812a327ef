"""BoxCoder.decode as Triton kernels: fixed shapes, and no wait for the host.

A peak is one integer key, its logit above its inverted index, so that keys are distinct, order as the
scores do, and say where they came from. A key of 0 is no peak.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from stagecast.lidar.angle_kernel import atan2
from stagecast.lidar.nms_kernel import suppress
from stagecast.models.centerpoint.coder import BoxCoder, Boxes
from stagecast.models.centerpoint.head import HeadMaps

CELL_BLOCK, SORT_BLOCK = 512, 8
INDEX_MASK = tl.constexpr(2**31 - 1)


@triton.jit
def _at(
    plane: tl.tuple, channel: tl.tensor, y: tl.tensor, x: tl.tensor, mask: tl.tensor, other: tl.tensor
) -> tl.tensor:
    values, channel_stride, y_stride, x_stride = plane
    return tl.load(values + channel * channel_stride + y * y_stride + x * x_stride, mask, other=other).to(tl.float32)


@triton.jit
def _proposal(key: tl.tensor) -> tl.tensor:
    return ((key & INDEX_MASK) ^ INDEX_MASK).to(tl.int32)


@triton.jit
def _find_peaks(
    heatmap: tl.tuple, keys: tl.tensor, maxima: tl.tensor, threshold: tl.tensor, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    block, label = tl.program_id(0), tl.program_id(1)
    group = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    cell = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    y, x = cell // WIDTH, cell % WIDTH
    logit = _at(heatmap, label, y, x, y < HEIGHT, float("-inf"))
    is_peak = tl.sigmoid(logit) > threshold
    for dy in tl.static_range(-1, 2):
        for dx in tl.static_range(-1, 2):
            inside = (y + dy >= 0) & (y + dy < HEIGHT) & (x + dx >= 0) & (x + dx < WIDTH)
            is_peak &= logit >= _at(heatmap, label, y + dy, x + dx, inside, float("-inf"))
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
    # Distinct keys guarantee a bound that exactly COUNT of them reach.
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
    leader = _proposal(tl.load(best_groups + member // GROUP, real, other=0)) - label * CELLS
    key = tl.load(keys + label * GROUPS * GROUP + leader // GROUP * GROUP + member % GROUP, real, other=0)
    found = _store_largest(key, best + label * COUNT, COUNT)
    slot = tl.arange(0, COUNT_TILE)
    tl.store(best + label * COUNT + slot, 0, (slot >= found) & (slot < COUNT))


@triton.jit
def _sort_candidates(
    best: tl.tensor, points_seen: tl.tensor, reg: tl.tuple, ranked: tl.tensor, centers: tl.tensor,
    candidates: tl.tensor, x0: tl.tensor, y0: tl.tensor, dx: tl.tensor, dy: tl.tensor, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, TOTAL: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index, every = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, TILE)
    key = tl.load(best + index, index < TOTAL, other=0)
    rivals = tl.load(best + every, every < TOTAL, other=0)
    rank = tl.sum((rivals[None, :] > key[:, None]).to(tl.int32), 1)
    if tl.program_id(0) == 0:
        tl.store(candidates, tl.where(tl.load(points_seen) > 0, tl.sum((rivals > 0).to(tl.int32)), 0))
    cell = _proposal(key) % (HEIGHT * WIDTH)
    y, x = cell // WIDTH, cell % WIDTH
    tl.store(ranked + rank, _proposal(key), key > 0)
    tl.store(centers + rank, (x + _at(reg, 0, y, x, key > 0, 0.0)) * dx + x0, key > 0)
    tl.store(centers + TOTAL + rank, (y + _at(reg, 1, y, x, key > 0, 0.0)) * dy + y0, key > 0)


@triton.jit
def _decode_kept(
    ranked: tl.tensor, centers: tl.tensor, kept_ranks: tl.tensor, count: tl.tensor, heatmap: tl.tuple, height: tl.tuple,
    dim: tl.tuple, rot: tl.tuple, vel: tl.tuple, boxes: tl.tensor, scores: tl.tensor, labels: tl.tensor,
    proposals: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TOTAL: tl.constexpr, MOST_TILE: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.arange(0, MOST_TILE)
    real = slot < tl.load(count)
    kept = tl.load(kept_ranks + slot, real, other=0)
    proposal = tl.load(ranked + kept, real, other=0)
    label, cell = proposal // (HEIGHT * WIDTH), proposal % (HEIGHT * WIDTH)
    y, x = cell // WIDTH, cell % WIDTH
    box = boxes + slot * 9
    tl.store(box, tl.load(centers + kept, real), real)
    tl.store(box + 1, tl.load(centers + TOTAL + kept, real), real)
    tl.store(box + 2, _at(height, 0, y, x, real, 0.0), real)
    for axis in tl.static_range(3):
        tl.store(box + 3 + axis, tl.exp(_at(dim, axis, y, x, real, 0.0)), real)
    tl.store(box + 6, atan2(_at(rot, 0, y, x, real, 0.0), _at(rot, 1, y, x, real, 1.0)), real)
    for axis in tl.static_range(2):
        tl.store(box + 7 + axis, _at(vel, axis, y, x, real, 0.0), real)
    tl.store(scores + slot, tl.sigmoid(_at(heatmap, label, y, x, real, 0.0)), real)
    tl.store(labels + slot, label, real)
    tl.store(proposals + slot, proposal, real)


def decode_boxes(coder: BoxCoder, maps: HeadMaps, points_seen: torch.Tensor) -> tuple[Boxes, torch.Tensor]:
    """Tensors of `max_boxes` rows, and how many of them are boxes: none, if `points_seen` is 0."""
    _, classes, height, width = maps.heatmap.shape
    count, most, cell_count = min(coder.proposals_per_class, height * width), coder.max_boxes, height * width
    total, tile = classes * count, triton.next_power_of_2
    group = min(tile(math.isqrt(cell_count // count)), CELL_BLOCK)
    blocks = triton.cdiv(cell_count, CELL_BLOCK)
    groups = blocks * CELL_BLOCK // group
    heatmap, reg, *regressions = ((each, *each.stride()[1:]) for each in maps)

    def empty(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=maps.heatmap.device)

    keys, maxima, best_groups, best = (
        empty(classes, groups * group),
        empty(classes, groups),
        empty(total),
        empty(total),
    )
    ranked, centers, candidates = empty(total, dtype=torch.int32), empty(2, total, dtype=torch.float32), empty()
    result = {
        "boxes": empty(most, 9, dtype=torch.float32),
        "scores": empty(most, dtype=torch.float32),
        "labels": empty(most),
        "proposals": empty(most),
    }
    geometry = [float(value) for value in (*coder.origin, *coder.cell_size)]
    _find_peaks[(blocks, classes)](
        heatmap, keys, maxima, float(coder.score_threshold), height, width, group, CELL_BLOCK
    )
    _best_of_class[(classes,)](
        keys, maxima, best_groups, best, cell_count, groups, group, count, tile(groups), tile(count),
        num_warps=4 if tile(count) * group <= 2048 else 16,
    )  # fmt: skip
    _sort_candidates[(triton.cdiv(total, SORT_BLOCK),)](
        best, points_seen, reg, ranked, centers, candidates, *geometry, height, width, total, tile(total), SORT_BLOCK
    )
    kept, rows = suppress(centers, candidates, coder.nms_radius, most)
    _decode_kept[(1,)](
        ranked, centers, kept, rows, heatmap, *regressions, *result.values(), height, width, total, tile(most)
    )
    return result, rows
