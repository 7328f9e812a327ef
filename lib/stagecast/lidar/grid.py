"""The voxel grid, and the one definition of which cell a point falls in."""

import math
from dataclasses import dataclass
from functools import cache
from types import MappingProxyType

import torch

from stagecast.errors import ConfigError, InputError

POINT_FEATURES = 5  # x, y, z, intensity, time lag
# A NaN point lies in no cell, so a frame can be padded to a bucket's size with them.
NAN_PADDING = MappingProxyType({"points": torch.nan})


@dataclass(frozen=True)
class VoxelGrid:
    point_range: tuple[float, ...]  # x, y, z minima, then maxima
    voxel_size: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.point_range) != 6 or len(self.voxel_size) != 3 or min(self.voxel_size) <= 0:
            raise ConfigError("point_range needs six numbers, and voxel_size three positive ones.")
        self._check_range()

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
        inside = ((cells >= 0) & (cells < shape)).all(dim=1) & _is_finite(points)
        return cells.long(), inside

    def objection_to(self, points: torch.Tensor) -> str | None:
        """Why no model on this grid can see these points, or None if it can."""
        if not len(points):
            return "there are no points."
        if self.locate(points.float())[1].any():
            return None
        low, high = ([round(value, 1) for value in end.tolist()] for end in points[:, :3].aminmax(dim=0))
        return (
            f"no point lies in the model's range {list(self.point_range)}: they span {low} to {high}. Are they "
            "in metres, in the sensor's frame, and in the order of data.columns?"
        )

    def _check_range(self) -> None:
        if any(count < 1 or abs(count - round(count)) > 1e-3 for count in self._cell_counts()):
            raise ConfigError(
                f"point_range {list(self.point_range)} is not a whole number of {list(self.voxel_size)} voxels."
            )

    def _cell_counts(self) -> list[float]:
        return [(self.point_range[3 + axis] - self.origin[axis]) / self.voxel_size[axis] for axis in range(3)]


@dataclass(frozen=True)
class AlignedGrid(VoxelGrid):
    """Cell borders lie at whole multiples of the voxel size, so the range may cut through cells. It includes its ends.

    Cells are counted from the one that holds the range's minimum, or with `from_frame` from each frame's lowest.
    """

    from_frame: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """An upper bound: each end may add a cell."""
        return tuple(math.ceil(count) + 2 for count in self._cell_counts())

    def locate(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        low, size, _ = grid_tensors(self, points.device)
        xyz = points[:, :3]
        inside = ((xyz >= low) & (xyz <= _range_end(self, points.device))).all(dim=1) & _is_finite(points)
        cells = torch.floor(xyz / size)
        if self.from_frame and len(points):
            first = torch.where(inside[:, None], cells, torch.inf).amin(dim=0)
        else:
            first = torch.floor(low / size)
        return (cells - first).long(), inside

    def _check_range(self) -> None:
        if min(self._cell_counts()) <= 0:
            raise ConfigError(f"point_range {list(self.point_range)} has a maximum that is not above its minimum.")


def _is_finite(points: torch.Tensor) -> torch.Tensor:
    return points.abs().amax(dim=1) < torch.inf


@cache
def _range_end(grid: VoxelGrid, device: torch.device) -> torch.Tensor:
    return torch.tensor(grid.point_range[3:], dtype=torch.float32, device=device)


@cache
def grid_tensors(grid: VoxelGrid, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Origin, voxel size and shape, kept so that no frame waits for their copy to the device."""
    return tuple(torch.tensor([grid.origin, grid.voxel_size, grid.shape], dtype=torch.float32, device=device))


@cache
def _key_strides(grid: VoxelGrid, device: torch.device) -> torch.Tensor:
    width, _, depth = grid.shape
    return torch.tensor([depth, width * depth, 1], device=device)


def checked_points(points: torch.Tensor, features: int, use_intensity: bool = True) -> torch.Tensor:
    """In float32, and without the fourth column unless `use_intensity`. Raises `InputError` for another shape."""
    if points.ndim != 2 or points.shape[1] != features:
        raise InputError(f"points has shape {list(points.shape)}; expected [N, {features}].")
    points = points.float()
    return points if use_intensity else torch.cat([points[:, :3], points[:, 4:]], dim=1)


def first_points(points: torch.Tensor, grid: VoxelGrid, slots: int) -> tuple[torch.Tensor, ...]:
    """Group points by cell, keeping the first `slots` of each in input order.

    Returns them as [cells, slots, features], zero padded; how many each cell has; and the cells' indices in
    (y, x, z) order, ascending.
    """
    coordinates, inside = grid.locate(points)
    kept = inside.nonzero()[:, 0]
    keys = (coordinates * _key_strides(grid, points.device)).sum(dim=1)
    point_cells, order = keys[kept].sort(stable=True)
    cells, group, counts = point_cells.unique_consecutive(return_inverse=True, return_counts=True)
    starts = counts.cumsum(0) - counts
    rank = torch.arange(len(order), device=points.device) - starts[group]
    # Points past the cap land in a spare slot, which saves a second compaction.
    padded = points.new_zeros(len(cells), slots + 1, points.shape[1])
    padded[group, rank.clamp(max=slots)] = points[kept[order]]
    return padded[:, :slots], counts.clamp(max=slots), cells


def unless_empty(boxes: dict[str, torch.Tensor], points: torch.Tensor, grid: VoxelGrid) -> dict[str, torch.Tensor]:
    """No boxes if no point is in the grid. An empty grid still gives a head's biases, which are not detections."""
    _, inside = grid.locate(points.float())
    return boxes if inside.any() else {name: values[:0] for name, values in boxes.items()}
