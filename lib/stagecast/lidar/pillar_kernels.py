"""Triton kernels behind pillar_rows."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from stagecast.lidar.grid import VoxelGrid
from stagecast.lidar.grouping_kernels import POINT_BLOCK, CountingSort, count_point, grid_arguments, point_key
from stagecast.lidar.pillars import DECORATIONS

PILLAR_BLOCK = 16


@triton.jit
def _count_points(
    points: tl.tensor, tallies: tl.tuple, total: tl.tensor, grid: tl.tuple, SHAPE: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    count_point(tallies, index, total, point_key(points, index, total, grid, SHAPE, FEATURES))


@triton.jit
def _decorate(
    points: tl.tensor, members: tl.tensor, starts: tl.tensor, sizes: tl.tensor, cells: tl.tensor, count: tl.tensor,
    features: tl.tensor, capacity: tl.tensor, grid: tl.tuple, SHAPE: tl.constexpr, FEATURES: tl.constexpr,
    DECORATIONS: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pillars = tl.minimum(tl.load(count), capacity)
    if tl.program_id(0) * BLOCK < pillars:
        pillar = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
        size = tl.load(sizes + pillar, pillar < pillars, other=0)
        cell = tl.load(cells + pillar, pillar < pillars, other=0)
        row = tl.load(starts + pillar, pillar < pillars, other=0) + tl.arange(0, SLOTS)[None, :]
        filled = tl.arange(0, SLOTS)[None, :] < size
        source = points + tl.load(members + row, filled, other=0) * FEATURES
        target = features + row * (FEATURES + DECORATIONS)
        for column in tl.static_range(FEATURES):
            value = tl.load(source + column, filled, other=0.0)
            tl.store(target + column, value, filled)
            if column < 3:
                mean = tl.div_rn(tl.sum(value, 1, keep_dims=True), tl.maximum(size, 1).to(tl.float32))
                tl.store(target + FEATURES + column, value - mean, filled)
            if column < DECORATIONS - 3:
                if column == 0:
                    place = cell % SHAPE[0]
                elif column == 1:
                    place = cell // SHAPE[0]
                else:
                    place = cell * 0  # pillars have one cell in z
                center = (place + 0.5) * grid[3 + column] + grid[column]
                tl.store(target + FEATURES + 3 + column, value - center, filled)


def group_points(
    points: torch.Tensor, grid: VoxelGrid, slots: int, capacity: int, decorations: int = DECORATIONS
) -> tuple[torch.Tensor, ...]:
    """The fields of PillarRows."""
    points = points.contiguous()
    total, columns = points.shape
    sort = CountingSort(total, grid.shape[0] * grid.shape[1], capacity, points.device)
    features = points.new_empty(total, columns + decorations)
    geometry = (*grid_arguments(grid), columns)
    _count_points[(triton.cdiv(total, POINT_BLOCK),)](points, sort.tallies, total, *geometry, POINT_BLOCK, num_warps=8)
    groups = sort.finish(slots)
    _decorate[(triton.cdiv(capacity, PILLAR_BLOCK),)](
        points, groups.members, groups.starts, groups.sizes, groups.cells, groups.total, features, capacity,
        *geometry, decorations, triton.next_power_of_2(slots), PILLAR_BLOCK, num_warps=4,
    )  # fmt: skip
    return features, groups.starts, groups.sizes, groups.cell_groups, groups.total
