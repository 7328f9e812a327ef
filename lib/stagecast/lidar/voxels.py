"""3D voxels as the mean of their first points. Indices are (batch, y, x, z), ascending."""

from typing import NamedTuple

import torch

from stagecast.lidar.grid import VoxelGrid, first_points
from stagecast.lidar.sparse.tables import indices_of


class Voxels(NamedTuple):
    voxel_means: torch.Tensor
    voxel_indices: torch.Tensor
    voxel_count: torch.Tensor  # the true count, even where it is over capacity


def voxelize(points: torch.Tensor, grid: VoxelGrid, slots: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Means and indices of any number of voxels, in eager PyTorch. This is the reference for the kernels."""
    padded, sizes, keys = first_points(points, grid, slots)
    width, height, depth = grid.shape
    return padded.sum(dim=1) / sizes[:, None], indices_of(keys, (height, width, depth))


def bounded_voxels(points: torch.Tensor, grid: VoxelGrid, slots: int, capacity: int) -> Voxels:
    """At most `capacity` rows. On a GPU their number is fixed, and those past the count hold anything."""
    if points.is_cuda and len(points):
        from stagecast.lidar.voxel_kernels import average_points

        return Voxels(*average_points(points, grid, slots, min(capacity, len(points))))
    means, indices = voxelize(points, grid, slots)
    return Voxels(means[:capacity], indices[:capacity], indices.new_full((), len(means)))
