"""Triton kernels behind bounded_voxels. A voxel's rank in the occupancy grid is its cell in the counting sort."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from stagecast.lidar.grid import VoxelGrid
from stagecast.lidar.grouping_kernels import POINT_BLOCK, CountingSort, count_point, grid_arguments, point_key
from stagecast.lidar.occupancy import Occupancy, occupy, rank_of

VOXEL_BLOCK = 32


@triton.jit
def _occupy_voxels(
    points: tl.tensor, keys: tl.tensor, bits: tl.tensor, total: tl.tensor, grid: tl.tuple, SHAPE: tl.constexpr,
    FEATURES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = point_key(points, index, total, grid, SHAPE, FEATURES)
    occupy(bits, key, key >= 0)
    tl.store(keys + index, key, index < total)


@triton.jit
def _count_by_rank(
    keys: tl.tensor, bits: tl.tensor, before: tl.tensor, tallies: tl.tuple, total: tl.tensor, capacity: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + index, index < total, other=-1)
    rank = rank_of(bits, before, key, key >= 0)
    count_point(tallies, index, total, tl.where(rank < capacity, rank, -1))


@triton.jit
def _average(
    points: tl.tensor, keys: tl.tensor, members: tl.tensor, starts: tl.tensor, sizes: tl.tensor, means: tl.tensor,
    indices: tl.tensor, capacity: tl.tensor, SHAPE: tl.constexpr, FEATURES: tl.constexpr, SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    voxel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    size = tl.load(sizes + voxel, voxel < capacity, other=0)
    start = tl.load(starts + voxel, size > 0, other=0)
    filled = tl.arange(0, SLOTS)[None, :] < size[:, None]
    member = tl.load(members + start[:, None] + tl.arange(0, SLOTS)[None, :], filled, other=0)
    for column in tl.static_range(FEATURES):
        total = tl.sum(tl.load(points + member * FEATURES + column, filled, other=0.0), 1)
        tl.store(
            means + voxel * FEATURES + column, tl.div_rn(total, tl.maximum(size, 1).to(tl.float32)), voxel < capacity
        )
    key = tl.load(keys + tl.load(members + start, size > 0, other=0), size > 0, other=0)
    tl.store(indices + voxel * 4, 0, voxel < capacity)
    tl.store(indices + voxel * 4 + 1, key // (SHAPE[0] * SHAPE[2]), voxel < capacity)
    tl.store(indices + voxel * 4 + 2, key // SHAPE[2] % SHAPE[0], voxel < capacity)
    tl.store(indices + voxel * 4 + 3, key % SHAPE[2], voxel < capacity)


def average_points(points: torch.Tensor, grid: VoxelGrid, slots: int, capacity: int) -> tuple[torch.Tensor, ...]:
    """The fields of Voxels."""
    points = points.contiguous()
    total, columns = points.shape
    blocks = (triton.cdiv(total, POINT_BLOCK),)
    occupancy = Occupancy.empty(math.prod(grid.shape), points.device)
    keys = occupancy.bits.new_empty(total)
    indices = occupancy.bits.new_empty(capacity, 4)
    means = points.new_empty(capacity, columns)
    sort = CountingSort(total, capacity, capacity, points.device)

    _occupy_voxels[blocks](
        points, keys, occupancy.bits, total, *grid_arguments(grid), columns, POINT_BLOCK, num_warps=8
    )
    occupancy.rank()
    _count_by_rank[blocks](
        keys, occupancy.bits, occupancy.before, sort.tallies, total, capacity, POINT_BLOCK, num_warps=8
    )
    groups = sort.finish(slots)
    _average[(triton.cdiv(capacity, VOXEL_BLOCK),)](
        points, keys, groups.members, groups.starts, groups.sizes, means, indices, capacity,
        grid.shape, columns, triton.next_power_of_2(slots), VOXEL_BLOCK, num_warps=4,
    )  # fmt: skip
    return means, indices, occupancy.total[0]
