"""Pillars as rows of points: no padded copy, and on a GPU fixed shapes and no wait for the host."""

from typing import NamedTuple

import torch

from stagecast.lidar import pillars
from stagecast.lidar.grid import VoxelGrid


class PillarRows(NamedTuple):
    """Pillars are in the order of their cells. Those past the true count have size 0."""

    point_features: torch.Tensor  # [rows, features + decorations]; rows that belong to no pillar may hold anything
    pillar_starts: torch.Tensor  # [pillars], each one's first row
    pillar_sizes: torch.Tensor  # [pillars]
    cell_pillars: torch.Tensor  # [y * x], each cell's pillar or -1
    pillar_count: torch.Tensor  # the true count, even where it is over capacity


def pillar_rows(
    points: torch.Tensor,
    grid: VoxelGrid,
    slots: int,
    capacity: int,
    fixed: bool = False,
    decorations: int = pillars.DECORATIONS,
) -> PillarRows:
    """Voxelize and decorate. With `fixed` there are exactly `capacity` pillars, and otherwise 1 to that many."""
    if not len(points):  # a NaN point lies in no cell, and keeps the tensors from being empty
        points = points.new_full((1, points.shape[1]), torch.nan)
    if points.is_cuda:
        from stagecast.lidar.pillar_kernels import group_points

        capacity = capacity if fixed else min(capacity, len(points))
        return PillarRows(*group_points(points, grid, slots, capacity, decorations))

    grouped = pillars.voxelize(points, grid, slots)
    kept = pillars.Pillars(*(each[:capacity] for each in grouped))
    rows = pillars.decorate(kept, grid, decorations)[pillars.filled_slots(kept.sizes, slots)]
    sizes = torch.zeros(capacity if fixed else max(len(kept.sizes), 1), dtype=torch.int32)
    sizes[: len(kept.sizes)] = kept.sizes
    cell_pillars = torch.full((grid.shape[0] * grid.shape[1],), -1, dtype=torch.int32)
    cell_pillars[kept.cells] = torch.arange(len(kept.cells), dtype=torch.int32)
    starts = (sizes.cumsum(0) - sizes).int()
    if not len(rows):
        rows = rows.new_zeros(1, rows.shape[1])
    return PillarRows(rows, starts, sizes, cell_pillars, torch.tensor(len(grouped.cells), dtype=torch.int32))


def pad_rows(point_features: torch.Tensor, starts: torch.Tensor, sizes: torch.Tensor, slots: int) -> torch.Tensor:
    """The [pillars, slots, features] form, in operators that export."""
    rows = starts[:, None] + torch.arange(slots, device=starts.device, dtype=starts.dtype)
    gathered = point_features[rows.long().clamp(max=point_features.shape[0] - 1)]
    # NaN * 0 is NaN, and a row outside any pillar may hold one. So this cannot be a product with the mask.
    return torch.where(pillars.filled_slots(sizes, slots)[..., None], gathered, 0)


def paint_canvas(features: torch.Tensor, cell_pillars: torch.Tensor, grid: VoxelGrid) -> torch.Tensor:
    """Each cell's pillar features or zeros, as [1, channels, y, x] in channels-last memory."""
    if features.is_cuda:
        from stagecast.lidar.gather_kernel import gather_rows

        canvas = gather_rows(features, cell_pillars)
    else:
        canvas = torch.where(cell_pillars[:, None] >= 0, features[cell_pillars], 0)
    return canvas.view(1, grid.shape[1], grid.shape[0], -1).permute(0, 3, 1, 2)
