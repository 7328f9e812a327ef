"""Greedy NMS on the GPU, with fixed shapes. boxes.py has the eager code that it must equal, and explains the IoU."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from stagecast.lidar import boxes

# A footprint is what NMS needs of a box. Its rows are x and y, and for rotated NMS also length, width, and the yaw's
# cosine and sine.
CIRCLE_ROWS, ROTATED_ROWS = 2, 6
TINY = tl.constexpr(boxes.TINY)


@triton.jit
def element_at(VALUES: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """VALUES[index], for an index that is known only when the kernel runs."""
    value = tl.where(index == 0, VALUES[0], 0)
    for other in tl.static_range(1, len(VALUES)):
        value = tl.where(index == other, VALUES[other], value)
    return value


@triton.jit
def _clamp(value: tl.tensor, half: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -half), half)


@triton.jit
def _fraction(value: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum((value - start) / tl.where(end == start, TINY, end - start), 0.0), 1.0)


@triton.jit
def _clamped_area(
    x0: tl.tensor, y0: tl.tensor, x1: tl.tensor, y1: tl.tensor, half_x: tl.tensor, half_y: tl.tensor
) -> tl.tensor:
    low, high = _clamp(y0, half_y), _clamp(y1, half_y)
    start = x0 + (x1 - x0) * _fraction(low, y0, y1)
    end = x0 + (x1 - x0) * _fraction(high, y0, y1)
    first, last = _clamp(start, half_x), _clamp(end, half_x)
    mean = last + (first - last) * (_fraction(first, start, end) + _fraction(last, start, end)) / 2
    return mean * (high - low)


@triton.jit
def _outline(footprint: tl.tensor, present: tl.tensor, TOTAL: tl.constexpr) -> tl.tuple:
    length, width = tl.load(footprint + 2 * TOTAL, present, 0.0), tl.load(footprint + 3 * TOTAL, present, 0.0)
    cos, sin = tl.load(footprint + 4 * TOTAL, present, 0.0), tl.load(footprint + 5 * TOTAL, present, 0.0)
    return length, width, cos, sin


@triton.jit
def _rotated_iou(gap_x: tl.tensor, gap_y: tl.tensor, own: tl.tuple, other: tl.tuple) -> tl.tensor:
    length, width, cos, sin = own
    other_length, other_width, other_cos, other_sin = other
    x, y = gap_x * cos + gap_y * sin, gap_y * cos - gap_x * sin
    turn_cos, turn_sin = other_cos * cos + other_sin * sin, other_sin * cos - other_cos * sin
    # From the other box's centre to its front left corner, and to its rear left one.
    front_x = (other_length * turn_cos - other_width * turn_sin) / 2
    front_y = (other_length * turn_sin + other_width * turn_cos) / 2
    rear_x, rear_y = front_x - other_length * turn_cos, front_y - other_length * turn_sin
    shared = _clamped_area(x + front_x, y + front_y, x + rear_x, y + rear_y, length / 2, width / 2)
    shared += _clamped_area(x + rear_x, y + rear_y, x - front_x, y - front_y, length / 2, width / 2)
    shared += _clamped_area(x - front_x, y - front_y, x - rear_x, y - rear_y, length / 2, width / 2)
    shared += _clamped_area(x - rear_x, y - rear_y, x + front_x, y + front_y, length / 2, width / 2)
    return shared / (length * width + other_length * other_width - shared)


@triton.jit
def _suppress(
    footprints: tl.tensor, candidates: tl.tensor, kept: tl.tensor, counts: tl.tensor, LIMITS: tl.constexpr,
    ROWS: tl.constexpr, TOTAL: tl.constexpr, TILE: tl.constexpr, MOST: tl.constexpr, MOST_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one list. It keeps the best box that is alive, drops those that it beats, and repeats."""
    number = tl.program_id(0)
    index = tl.arange(0, TILE)
    slot = tl.arange(0, MOST_TILE)
    footprints += number * ROWS * TOTAL
    limit = element_at(LIMITS, number)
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
    """For each list, the positions of its kept boxes, padded with 0 to `most`; and how many it kept.

    `footprints` is [lists, rows, N], by falling score, and the first `candidates` of each list take part. A list's
    limit is an IoU where there are ROTATED_ROWS. Otherwise it is a radius, and 0 keeps all.
    """
    lists, rows, total = footprints.shape
    tile = triton.next_power_of_2(total)
    kept = footprints.new_empty(lists, most, dtype=torch.int32)
    counts = footprints.new_empty(lists, dtype=torch.int32)
    if rows == ROTATED_ROWS:
        warps = min(triton.cdiv(tile, 32), 16)
    else:
        # The kernel compares squared distances, and none is below -1.
        limits = [radius**2 if radius else -1 for radius in limits]
        warps = 1 if total <= 256 else 4
    _suppress[(lists,)](
        footprints.contiguous(), candidates, kept, counts, tuple(map(float, limits)), rows, total, tile, most,
        triton.next_power_of_2(most), num_warps=warps,
    )  # fmt: skip
    return kept, counts
