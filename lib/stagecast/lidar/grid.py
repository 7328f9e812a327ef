"""The voxel grid, and the one definition of which cell a point falls in."""

from dataclasses import dataclass
from functools import cache

import torch

from stagecast.errors import ConfigError


@dataclass(frozen=True)
class VoxelGrid:
    point_range: tuple[float, ...]  # x, y, z minima, then maxima
    voxel_size: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.point_range) != 6 or len(self.voxel_size) != 3 or min(self.voxel_size) <= 0:
            raise ConfigError("point_range needs six numbers, and voxel_size three positive ones.")
        if any(count < 1 or abs(count - round(count)) > 1e-3 for count in self._cell_counts()):
            raise ConfigError(
                f"point_range {list(self.point_range)} is not a whole number of {list(self.voxel_size)} voxels."
            )

    @property
    def origin(self) -> tuple[float, ...]:
        return self.point_range[:3]

    @property
    def shape(self) -> tuple[int, ...]:
        """Cells along x, y and z."""
        return tuple(round(count) for count in self._cell_counts())

    def locate(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each point's (x, y, z) cell, and whether it is finite and inside the grid."""
        origin, size, shape = grid_tensors(self, points.device)
        # The divisor is a tensor: CUDA turns division by a number into a product with its reciprocal,
        # which moves points that lie on a cell border.
        cells = torch.floor((points[:, :3] - origin) / size)
        inside = ((cells >= 0) & (cells < shape)).all(dim=1) & (points.abs().amax(dim=1) < torch.inf)
        return cells.long(), inside

    def _cell_counts(self) -> list[float]:
        return [(self.point_range[3 + axis] - self.origin[axis]) / self.voxel_size[axis] for axis in range(3)]


@cache
def grid_tensors(grid: VoxelGrid, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Origin, voxel size and shape, kept so that no frame waits for their copy to the device."""
    return tuple(torch.tensor([grid.origin, grid.voxel_size, grid.shape], dtype=torch.float32, device=device))
