"""Pillars in eager PyTorch, padded and of any number. This is the reference for pillar_rows.py."""

from typing import NamedTuple

import torch

from stagecast.lidar.grid import VoxelGrid, first_points, grid_tensors

DECORATIONS = 6  # offsets to the pillar's mean and to its centre; with 5, the centre has no z


class Pillars(NamedTuple):
    points: torch.Tensor  # [pillars, slots, features], zero past `sizes`
    sizes: torch.Tensor  # [pillars]
    cells: torch.Tensor  # [pillars], y * width + x, ascending


def voxelize(points: torch.Tensor, grid: VoxelGrid, slots: int) -> Pillars:
    return Pillars(*first_points(points, grid, slots))


def decorate(pillars: Pillars, grid: VoxelGrid, decorations: int = DECORATIONS) -> torch.Tensor:
    """Append to each point its offsets to its pillar's mean and centre. Padded rows stay zero."""
    points, sizes, cells = pillars
    xyz = points[..., :3]
    mean = xyz.sum(dim=1, keepdim=True) / sizes[:, None, None]
    width = grid.shape[0]
    origin, size, _ = grid_tensors(grid, points.device)
    coordinates = torch.stack([cells % width, cells // width, torch.zeros_like(cells)], dim=1)
    center = (coordinates + 0.5) * size + origin
    to_center = (xyz - center[:, None])[..., : decorations - 3]
    features = torch.cat([points, xyz - mean, to_center], dim=2)
    return features * filled_slots(sizes, points.shape[1])[..., None]


def filled_slots(sizes: torch.Tensor, slots: int) -> torch.Tensor:
    return torch.arange(slots, device=sizes.device, dtype=sizes.dtype) < sizes[:, None]


def scatter(features: torch.Tensor, cells: torch.Tensor, grid: VoxelGrid) -> torch.Tensor:
    """One row of features per pillar, as a [1, channels, y, x] canvas."""
    width, height, _ = grid.shape
    canvas = features.new_zeros(features.shape[1], height * width)
    canvas[:, cells] = features.t()
    return canvas.view(1, -1, height, width)
