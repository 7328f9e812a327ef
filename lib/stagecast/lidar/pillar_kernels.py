"""Triton kernels behind pillar_rows: a counting sort of points by cell, and the canvas.

Atomics give each point a place among its cell's points in no fixed order; a second pass ranks them by
input index, so the result is deterministic and equals the eager one.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from stagecast.lidar.grid import VoxelGrid
from stagecast.lidar.pillars import DECORATIONS

POINT_BLOCK, CELL_BLOCK, RANK_BLOCK, PILLAR_BLOCK = 512, 2048, 64, 4


@triton.jit
def axis_cell(coordinate: tl.tensor, origin: tl.tensor, size: tl.tensor) -> tl.tensor:
    # Triton's `/` is approximate, which moves points that lie on a cell border.
    return tl.floor(tl.div_rn(coordinate - origin, size))


@triton.jit
def _count_points(
    points: tl.tensor, point_cells: tl.tensor, arrivals: tl.tensor, counts: tl.tensor, total: tl.tensor, x0: tl.tensor,
    y0: tl.tensor, z0: tl.tensor, dx: tl.tensor, dy: tl.tensor, dz: tl.tensor, WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr, FEATURES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = index < total
    row = points + index * FEATURES
    x = axis_cell(tl.load(row, present), x0, dx)
    y = axis_cell(tl.load(row + 1, present), y0, dy)
    z = axis_cell(tl.load(row + 2, present), z0, dz)
    inside = present & (x >= 0) & (x < WIDTH) & (y >= 0) & (y < HEIGHT) & (z == 0)
    for column in tl.static_range(3, FEATURES):
        inside &= tl.abs(tl.load(row + column, inside, other=0.0)) < float("inf")
    cell = tl.where(inside, y, 0).to(tl.int32) * WIDTH + tl.where(inside, x, 0).to(tl.int32)
    tl.store(arrivals + index, tl.atomic_add(counts + cell, 1, inside, sem="relaxed"), inside)
    tl.store(point_cells + index, tl.where(inside, cell, -1), present)


@triton.jit
def _points_and_pillars(count: tl.tensor) -> tl.tensor:
    """Both tallies in one integer, so that one scan serves."""
    return (count.to(tl.int64) << 32) | (count > 0).to(tl.int64)


@triton.jit
def _sum_blocks(counts: tl.tensor, sums: tl.tensor, CELLS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(_points_and_pillars(tl.load(counts + cell, cell < CELLS, other=0))))


@triton.jit
def _lay_out_pillars(
    counts: tl.tensor, sums: tl.tensor, cell_starts: tl.tensor, cell_pillars: tl.tensor, starts: tl.tensor,
    sizes: tl.tensor, cells: tl.tensor, totals: tl.tensor, capacity: tl.tensor, CELLS: tl.constexpr,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    earlier = tl.arange(0, BLOCKS)
    before = tl.sum(tl.load(sums + earlier, earlier < block, other=0))
    cell = block * BLOCK + tl.arange(0, BLOCK)
    count = tl.load(counts + cell, cell < CELLS, other=0)
    tally = _points_and_pillars(count)
    running = before + tl.cumsum(tally, 0) - tally
    start, pillar = (running >> 32).to(tl.int32), running.to(tl.int32)
    kept = (count > 0) & (pillar < capacity)
    tl.store(cell_starts + cell, start, cell < CELLS)
    tl.store(cell_pillars + cell, tl.where(kept, pillar, -1), cell < CELLS)
    tl.store(starts + pillar, start, kept)
    tl.store(sizes + pillar, tl.minimum(count, SLOTS), kept)
    tl.store(cells + pillar, cell, kept)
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
    SLOTS: tl.constexpr, BLOCK: tl.constexpr,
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
            other = at + tl.arange(0, 2 * BLOCK)
            rivals = tl.load(keys + other, other < total, other=0x7FFFFFFFFFFFFFFF)
            rank += tl.sum((rivals[None, :] < key[:, None]).to(tl.int32), 1)
            at += 2 * BLOCK
            # A point that is known to be past the cap needs no exact rank, which keeps crowded cells linear.
            last = tl.max(tl.where(rank < SLOTS, end, 0))
        tl.store(members + start + rank, key.to(tl.int32), rank < SLOTS)


@triton.jit
def _decorate(
    points: tl.tensor, members: tl.tensor, starts: tl.tensor, sizes: tl.tensor, cells: tl.tensor, totals: tl.tensor,
    features: tl.tensor, capacity: tl.tensor, x0: tl.tensor, y0: tl.tensor, z0: tl.tensor, dx: tl.tensor, dy: tl.tensor,
    dz: tl.tensor, WIDTH: tl.constexpr, FEATURES: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    count = tl.minimum(tl.load(totals), capacity)
    if tl.program_id(0) * BLOCK < count:
        pillar = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
        size = tl.load(sizes + pillar, pillar < count, other=0)
        cell = tl.load(cells + pillar, pillar < count, other=0)
        row = tl.load(starts + pillar, pillar < count, other=0) + tl.arange(0, SLOTS)[None, :]
        filled = tl.arange(0, SLOTS)[None, :] < size
        source = points + tl.load(members + row, filled, other=0) * FEATURES
        target = features + row * (FEATURES + 6)
        for column in tl.static_range(FEATURES):
            value = tl.load(source + column, filled, other=0.0)
            tl.store(target + column, value, filled)
            if column < 3:
                if column == 0:
                    center = (cell % WIDTH + 0.5) * dx + x0
                elif column == 1:
                    center = (cell // WIDTH + 0.5) * dy + y0
                else:
                    center = (cell * 0 + 0.5) * dz + z0
                mean = tl.div_rn(tl.sum(value, 1, keep_dims=True), tl.maximum(size, 1).to(tl.float32))
                tl.store(target + FEATURES + column, value - mean, filled)
                tl.store(target + FEATURES + 3 + column, value - center, filled)


def group_points(points: torch.Tensor, grid: VoxelGrid, slots: int, capacity: int) -> tuple[torch.Tensor, ...]:
    """The fields of PillarRows."""
    points = points.contiguous()
    (total, columns), (width, height, _) = points.shape, grid.shape
    cell_count, geometry = width * height, [float(value) for value in (*grid.origin, *grid.voxel_size)]
    cell_blocks, point_blocks = triton.cdiv(cell_count, CELL_BLOCK), triton.cdiv(total, POINT_BLOCK)

    def integers(size: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=points.device)

    # One fill for all that must start at zero; each part starts on a 64-byte boundary.
    stride = triton.cdiv(capacity, 16) * 16
    zeros = integers(2 * stride + cell_count).zero_()
    starts, sizes, counts = zeros[:capacity], zeros[stride : stride + capacity], zeros[2 * stride :]
    point_cells, arrivals, members, keys = (
        integers(total),
        integers(total),
        integers(total),
        integers(total, torch.int64),
    )
    cell_starts, cell_pillars, cells = integers(cell_count), integers(cell_count), integers(capacity)
    sums, totals = integers(cell_blocks, torch.int64), integers(2)  # totals: pillars, points inside
    features = points.new_empty(total, columns + DECORATIONS)

    _count_points[(point_blocks,)](
        points,
        point_cells,
        arrivals,
        counts,
        total,
        *geometry,
        width,
        height,
        columns,
        POINT_BLOCK,
        num_warps=8,
    )
    _sum_blocks[(cell_blocks,)](counts, sums, cell_count, CELL_BLOCK, num_warps=8)
    _lay_out_pillars[(cell_blocks,)](
        counts, sums, cell_starts, cell_pillars, starts, sizes, cells, totals, capacity,
        cell_count, slots, CELL_BLOCK, triton.next_power_of_2(cell_blocks), num_warps=16,
    )  # fmt: skip
    _sort_by_cell[(point_blocks,)](point_cells, arrivals, cell_starts, keys, total, POINT_BLOCK, num_warps=8)
    _rank_within_cell[(triton.cdiv(total, RANK_BLOCK),)](keys, counts, cell_starts, totals, members, slots, RANK_BLOCK)
    _decorate[(triton.cdiv(capacity, PILLAR_BLOCK),)](
        points, members, starts, sizes, cells, totals, features, capacity, *geometry,
        width, columns, triton.next_power_of_2(slots), PILLAR_BLOCK, num_warps=2,
    )  # fmt: skip
    return features, starts, sizes, cell_pillars, totals[0]


@triton.jit
def _gather_rows(
    rows: tl.tensor, choices: tl.tensor, result: tl.tensor, total: tl.tensor, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    choice = tl.load(choices + index, index < total, other=-1)
    values = tl.load(rows + choice * WIDTH + column, (choice >= 0) & (column < WIDTH), other=0.0)
    tl.store(result + index * WIDTH + column, values, (index < total) & (column < WIDTH))


def gather_rows(rows: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """rows[choices], with zeros for -1. Every element is written, so nothing of an earlier frame remains."""
    total, width, block = len(choices), rows.shape[1], 128
    result = rows.new_empty(total, width)
    _gather_rows[(triton.cdiv(total, block),)](
        rows.contiguous(), choices, result, total, width, triton.next_power_of_2(width), block
    )
    return result
