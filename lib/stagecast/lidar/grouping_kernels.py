"""A counting sort of points by cell on the GPU, which keeps the first points of each cell in input order.

Atomics give each point a place among its cell's points in no fixed order (its arrival); a second pass ranks them by
input index, so the result is deterministic and equals the eager one.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from stagecast.lidar.grid import VoxelGrid

POINT_BLOCK, CELL_BLOCK, RANK_BLOCK = 512, 2048, 32
RANK_STEP = 64  # keys at a time. Most cells are small, and one warp needs no barrier to add up their ranks


def grid_arguments(grid: VoxelGrid) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """A kernel's `grid` and `SHAPE`."""
    return tuple(map(float, (*grid.origin, *grid.voxel_size))), grid.shape


@triton.jit
def _axis_cell(
    row: tl.tensor, present: tl.tensor, grid: tl.tuple, SHAPE: tl.constexpr, AXIS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # Triton's `/` is approximate, which moves points that lie on a cell border.
    cell = tl.floor(tl.div_rn(tl.load(row + AXIS, present) - grid[AXIS], grid[3 + AXIS]))
    return tl.where(present & (cell >= 0) & (cell < SHAPE[AXIS]), cell, -1).to(tl.int32)


@triton.jit
def point_key(
    points: tl.tensor, index: tl.tensor, total: tl.tensor, grid: tl.tuple, SHAPE: tl.constexpr, FEATURES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The index of each point's cell in (y, x, z) order, or -1 if it is outside or not finite."""
    row = points + index * FEATURES
    present = index < total
    x, y = _axis_cell(row, present, grid, SHAPE, 0), _axis_cell(row, present, grid, SHAPE, 1)
    z = _axis_cell(row, present, grid, SHAPE, 2)
    inside = (x >= 0) & (y >= 0) & (z >= 0)
    for column in tl.static_range(3, FEATURES):
        inside &= tl.abs(tl.load(row + column, present, other=0.0)) < float("inf")
    return tl.where(inside, (y * SHAPE[0] + x) * SHAPE[2] + z, -1)


@triton.jit
def count_point(tallies: tl.tuple, index: tl.tensor, total: tl.tensor, cell: tl.tensor) -> None:
    """The sort's first step, for the caller's kernel to take. A cell of -1 leaves the point out."""
    point_cells, arrivals, counts = tallies
    tl.store(arrivals + index, tl.atomic_add(counts + cell, 1, cell >= 0, sem="relaxed"), cell >= 0)
    tl.store(point_cells + index, cell, index < total)


@triton.jit
def _points_and_groups(count: tl.tensor) -> tl.tensor:
    """A cell's points in the high 32 bits and whether it has any in the low, so that one scan sums both."""
    return (count.to(tl.int64) << 32) | (count > 0).to(tl.int64)


@triton.jit
def _sum_blocks(counts: tl.tensor, sums: tl.tensor, cell_count: tl.tensor, BLOCK: tl.constexpr) -> None:
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(_points_and_groups(tl.load(counts + cell, cell < cell_count, other=0))))


@triton.jit
def _lay_out_groups(
    counts: tl.tensor, sums: tl.tensor, cell_starts: tl.tensor, cell_groups: tl.tensor, starts: tl.tensor,
    sizes: tl.tensor, cells: tl.tensor, totals: tl.tensor, capacity: tl.tensor, cell_count: tl.tensor,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Scan the counts, which gives each occupied cell its group's number and the place of its first point."""
    block = tl.program_id(0)
    earlier = tl.arange(0, BLOCKS)
    before = tl.sum(tl.load(sums + earlier, earlier < block, other=0))
    cell = block * BLOCK + tl.arange(0, BLOCK)
    count = tl.load(counts + cell, cell < cell_count, other=0)
    tally = _points_and_groups(count)
    running = before + tl.cumsum(tally, 0) - tally
    start, group = (running >> 32).to(tl.int32), running.to(tl.int32)
    kept = (count > 0) & (group < capacity)
    tl.store(cell_starts + cell, start, cell < cell_count)
    tl.store(cell_groups + cell, tl.where(kept, group, -1), cell < cell_count)
    tl.store(starts + group, start, kept)
    tl.store(sizes + group, tl.minimum(count, SLOTS), kept)
    tl.store(cells + group, cell, kept)
    if block == tl.num_programs(0) - 1:
        whole = before + tl.sum(tally)
        tl.store(totals, whole.to(tl.int32))
        tl.store(totals + 1, (whole >> 32).to(tl.int32))


@triton.jit
def _sort_by_cell(
    point_cells: tl.tensor, arrivals: tl.tensor, cell_starts: tl.tensor, keys: tl.tensor, total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cell = tl.load(point_cells + index, index < total, other=-1)
    inside = cell >= 0
    place = tl.load(cell_starts + cell, inside, other=0) + tl.load(arrivals + index, inside, other=0)
    tl.store(keys + place, (cell.to(tl.int64) << 32) | index.to(tl.int64), inside)


@triton.jit
def _rank_within_cell(
    keys: tl.tensor, counts: tl.tensor, cell_starts: tl.tensor, totals: tl.tensor, members: tl.tensor,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A key's place in sorted order is the number of smaller keys, and only its cell's need be read."""
    first = tl.program_id(0) * BLOCK
    total = tl.load(totals + 1)
    if first < total:
        # Places past the end repeat the last key, and so only store its result again.
        key = tl.load(keys + tl.minimum(first + tl.arange(0, BLOCK), total - 1))
        cell = (key >> 32).to(tl.int32)
        start = tl.load(cell_starts + cell)
        end = start + tl.load(counts + cell)
        at = tl.min(start)
        rank = at - start
        last = tl.max(end)
        while at < last:
            other = at + tl.arange(0, STEP)
            other_keys = tl.load(keys + other, other < total, other=0x7FFFFFFFFFFFFFFF)
            rank += tl.sum((other_keys[None, :] < key[:, None]).to(tl.int32), 1)
            at += STEP
            # A point that is known to be past the cap needs no exact rank, which keeps crowded cells linear.
            last = tl.max(tl.where(rank < SLOTS, end, 0))
        tl.store(members + start + rank, key.to(tl.int32), rank < SLOTS)


class Groups(NamedTuple):
    """One group per occupied cell, in the cells' order. Groups past the count have size 0."""

    members: torch.Tensor  # point indices; a group's lie at start, start + 1, ...
    starts: torch.Tensor
    sizes: torch.Tensor
    cells: torch.Tensor
    cell_groups: torch.Tensor  # each cell's group or -1
    total: torch.Tensor  # the true count, even where it is over capacity


class CountingSort:
    """Pass `tallies` to a kernel that calls `count_point` for every point, then `finish`."""

    def __init__(self, points: int, cells: int, capacity: int, device: torch.device) -> None:
        # One fill for all that must start at zero; each part starts on a 64-byte boundary.
        stride = triton.cdiv(capacity, 16) * 16
        zeros = torch.zeros(2 * stride + cells, dtype=torch.int32, device=device)
        self._starts, self._sizes = zeros[:capacity], zeros[stride : stride + capacity]
        point_cells, arrivals = zeros.new_empty(points), zeros.new_empty(points)
        counts = zeros[2 * stride :]
        self.tallies = (point_cells, arrivals, counts)

    def finish(self, slots: int) -> Groups:
        point_cells, arrivals, counts = self.tallies
        starts, sizes = self._starts, self._sizes
        total = len(point_cells)
        cell_count = len(counts)
        capacity = len(starts)
        blocks = triton.cdiv(cell_count, CELL_BLOCK)
        members = counts.new_empty(total)
        keys = counts.new_empty(total, dtype=torch.int64)
        sums = counts.new_empty(blocks, dtype=torch.int64)
        cell_starts = counts.new_empty(cell_count)
        cell_groups = counts.new_empty(cell_count)
        cells = counts.new_empty(capacity)
        totals = counts.new_empty(2)  # groups, and points in them

        _sum_blocks[(blocks,)](counts, sums, cell_count, CELL_BLOCK, num_warps=8)
        _lay_out_groups[(blocks,)](
            counts, sums, cell_starts, cell_groups, starts, sizes, cells, totals, capacity,
            cell_count, slots, CELL_BLOCK, triton.next_power_of_2(blocks), num_warps=16,
        )  # fmt: skip
        _sort_by_cell[(triton.cdiv(total, POINT_BLOCK),)](
            point_cells, arrivals, cell_starts, keys, total, POINT_BLOCK, num_warps=8
        )
        _rank_within_cell[(triton.cdiv(total, RANK_BLOCK),)](
            keys, counts, cell_starts, totals, members, slots, RANK_BLOCK, RANK_STEP, num_warps=1
        )
        return Groups(members, starts, sizes, cells, cell_groups, totals[0])
