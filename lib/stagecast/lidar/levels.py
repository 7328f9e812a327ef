"""PTv3's tables for each level of voxels, and the z-order codes that the eager and the Triton code both start from."""

from functools import cache
from typing import NamedTuple

import torch
from torch.nn import functional

from stagecast.lidar.grid import VoxelGrid

AXIS_BITS = 16
OUTSIDE = 1 << 3 * AXIS_BITS  # sorts after every code
CHILDREN = 8
Z_BITS = (OUTSIDE - 1) // 7  # every third bit: ...001001


class Scheme(NamedTuple):
    """Which tables a network reads."""

    depth: int  # the number of levels
    window: int
    curves: int = 2  # z-order, and z-order with x and y swapped; with 4, Hilbert's curve in the same two ways
    hilbert_margin: int = 0
    stem_kernel: int = 1

    def hilbert_bits(self, cells: torch.Tensor) -> int:
        """The curve fills the smallest cube that holds the frame and the margin, and each size runs another way."""
        return (int(cells.max()) + self.hilbert_margin).bit_length()


class Level(NamedTuple):
    """Every table holds row numbers, as int32."""

    neighbours: torch.Tensor  # [voxels, 27], or -1
    windows: torch.Tensor  # [curves, windows, size]; the last window reaches back into the one before it
    places: torch.Tensor  # [curves, voxels], where a voxel's own result lies among the flattened windows
    children: torch.Tensor  # [voxels, 8] of the level below, the last one repeated; empty at level 0
    parents: torch.Tensor  # [voxels] of the level above; empty at the top
    stem_neighbours: torch.Tensor | None = None  # [voxels, stem_kernel ** 3], or -1; at level 0, for a kernel above 1


class Serialized(NamedTuple):
    levels: list[Level]
    first_points: torch.Tensor  # [voxels, features], each finest voxel's first point in input order
    point_voxels: torch.Tensor  # [points], or -1 outside the grid


def point_codes(points: torch.Tensor, grid: VoxelGrid) -> tuple[torch.Tensor, torch.Tensor]:
    """Each point's cell and its z-order code: 0 and OUTSIDE for a point that is not in the grid.

    Of each three bits, x has the highest and z the lowest.
    """
    cells, inside = grid.locate(points)
    cells = cells * inside[:, None]
    shifts = 2 - multiples(3, 1, cells.device)  # of x, y and z
    codes = (spread_bits(cells.device)[cells] << shifts).sum(dim=1)
    return cells, torch.where(inside, codes, OUTSIDE)


def number_voxels(codes: torch.Tensor, depth: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each level and sorted point: whether it is its voxel's first, and that voxel's number.

    The voxels of all levels are numbered in one sequence, so that each later step is one launch.
    """
    previous = functional.pad(codes, (1, 0), value=OUTSIDE)[:-1]
    shifts = multiples(depth, 3, codes.device)[:, None]  # each level drops the lowest bit of each axis
    is_first = ((codes ^ previous) >> shifts != 0) & (codes < OUTSIDE)
    numbers = is_first.flatten().cumsum(0, dtype=torch.int32).view(depth, len(codes)) - 1
    return is_first, numbers


@cache
def multiples(count: int, step: int, device: torch.device) -> torch.Tensor:
    return torch.arange(count, device=device) * step


@cache
def spread_bits(device: torch.device) -> torch.Tensor:
    """A table of every coordinate, with two zero bits put before each of its own."""
    places = torch.arange(AXIS_BITS)
    bits = (torch.arange(1 << AXIS_BITS)[:, None] >> places) & 1
    return (bits << (3 * places)).sum(dim=1).to(device)
