"""Greedy NMS on the GPU, with fixed shapes. boxes.py has the defining forms."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from stagecast.lidar import boxes

# Rows of a list of footprints: x and y, and for rotated NMS also length, width, and the yaw's cosine and sine.
CIRCLE_ROWS, ROTATED_ROWS = 2, 6
TINY = tl.constexpr(boxes.TINY)


@triton.jit
def entry(VALUES: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """VALUES[index], for an index that is known only when the kernel runs."""
    value = tl.where(index == 0, VALUES[0], 0)
    for other in tl.static_range(1, len(VALUES)):
        value = tl.where(index == other, VALUES[other], value)
    return value


@triton.jit
def _clamp(value: tl.tensor, half: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -half), half)


@triton.jit
def _share(value: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum((value - start) / tl.where(end == start, TINY, end - start), 0.0), 1.0)


@triton.jit
def _clamped_area(
    x0: tl.tensor, y0: tl.tensor, x1: tl.tensor, y1: tl.tensor, half_x: tl.tensor, half_y: tl.tensor
) -> tl.tensor:
    low, high = _clamp(y0, half_y), _clamp(y1, half_y)
    start, end = x0 + (x1 - x0) * _share(low, y0, y1), x0 + (x1 - x0) * _share(high, y0, y1)
    first, last = _clamp(start, half_x), _clamp(end, half_x)
    return (last + (first - last) * (_share(first, start, end) + _share(last, start, end)) / 2) * (high - low)


@triton.jit
def _outline(footprint: tl.tensor, present: tl.tensor, TOTAL: tl.constexpr) -> tl.tuple:
    length, width = tl.load(footprint + 2 * TOTAL, present, 0.0), tl.load(footprint + 3 * TOTAL, present, 0.0)
    return length, width, tl.load(footprint + 4 * TOTAL, present, 0.0), tl.load(footprint + 5 * TOTAL, present, 0.0)


@triton.jit
def _rotated_iou(gap_x: tl.tensor, gap_y: tl.tensor, own: tl.tuple, other: tl.tuple) -> tl.tensor:
    length, width, cos, sin = own
    x, y = gap_x * cos + gap_y * sin, gap_y * cos - gap_x * sin
    turn_cos, turn_sin = other[2] * cos + other[3] * sin, other[3] * cos - other[2] * sin
    # From the other box's centre to its front left corner, and to its rear left one.
    front_x, front_y = (other[0] * turn_cos - other[1] * turn_sin) / 2, (other[0] * turn_sin + other[1] * turn_cos) / 2
    rear_x, rear_y = front_x - other[0] * turn_cos, front_y - other[0] * turn_sin
    shared = _clamped_area(x + front_x, y + front_y, x + rear_x, y + rear_y, length / 2, width / 2)
    shared += _clamped_area(x + rear_x, y + rear_y, x - front_x, y - front_y, length / 2, width / 2)
    shared += _clamped_area(x - front_x, y - front_y, x - rear_x, y - rear_y, length / 2, width / 2)
    shared += _clamped_area(x - rear_x, y - rear_y, x + front_x, y + front_y, length / 2, width / 2)
    return shared / (length * width + other[0] * other[1] - shared)


@triton.jit
def _suppress(
    footprints: tl.tensor, candidates: tl.tensor, kept: tl.tensor, counts: tl.tensor, LIMITS: tl.constexpr,
    ROWS: tl.constexpr, TOTAL: tl.constexpr, TILE: tl.constexpr, MOST: tl.constexpr, MOST_TILE: tl.constexpr,
) -> None:  # fmt: skip
    number, index, slot = tl.program_id(0), tl.arange(0, TILE), tl.arange(0, MOST_TILE)
    footprints += number * ROWS * TOTAL
    limit = entry(LIMITS, number)
    alive = index < tl.minimum(tl.load(candidates + number), TOTAL)
    xs, ys = tl.load(footprints + index, alive, other=0.0), tl.load(footprints + TOTAL + index, alive, other=0.0)
    if ROWS > 2:
        outlines = _outline(footprints + index, alive, TOTAL)
    winners = tl.zeros((MOST_TILE,), tl.int32)
    found = 0
    winner = tl.min(tl.where(alive, index, TILE))
    while (winner < TILE) & (found < MOST):
        winners = tl.where(slot == found, winner, winners)
        found += 1
        gap_x, gap_y = xs - tl.load(footprints + winner), ys - tl.load(footprints + TOTAL + winner)
        if ROWS > 2:
            beaten = _rotated_iou(gap_x, gap_y, _outline(footprints + winner, winner < TILE, TOTAL), outlines) > limit
        else:
            beaten = gap_x * gap_x + gap_y * gap_y <= limit
        alive &= (index > winner) & ~beaten
        winner = tl.min(tl.where(alive, index, TILE))
    tl.store(kept + number * MOST + slot, winners, slot < MOST)
    tl.store(counts + number, found)


def suppress(
    footprints: torch.Tensor, candidates: torch.Tensor, limits: Sequence[float], most: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each list of boxes, `most` positions, and how many of them are kept boxes; the others are 0.

    `footprints` is [lists, rows, N], by falling score, and the first `candidates` of each list take part. A list's
    limit is an IoU where there are ROTATED_ROWS. Otherwise it is a radius, and 0 keeps all.
    """
    (lists, rows, total), tile = footprints.shape, triton.next_power_of_2
    kept, counts = (footprints.new_empty(shape, dtype=torch.int32) for shape in ((lists, most), (lists,)))
    if rows == ROTATED_ROWS:
        warps = min(triton.cdiv(tile(total), 32), 16)
    else:
        limits, warps = [radius**2 or -1 for radius in limits], 1 if total <= 256 else 4
    _suppress[(lists,)](
        footprints.contiguous(), candidates, kept, counts, tuple(map(float, limits)), rows, total, tile(total), most,
        tile(most), num_warps=warps,
    )  # fmt: skip
    return kept, counts
