"""`serialize` as two CUDA graphs, since the host takes longer to launch its kernels than the GPU to run them."""

import math

import torch

from stagecast.lidar.grid import VoxelGrid
from stagecast.lidar.levels import Scheme, Serialized
from stagecast.lidar.serialization import serialize
from stagecast.runtime.backends.cuda_graphs import GraphPool, PaddedBuffer, recording

HEADROOM = 1.6  # the capacities, as multiples of the frame that they are chosen by


class ReplayedSerializer:
    """Like `serialize`, but a result is valid only until the next call. The graphs grow to hold the largest frame."""

    def __init__(self, grid: VoxelGrid, scheme: Scheme) -> None:
        self._grid = grid
        self._scheme = scheme
        self._graphs: _Graphs | None = None

    def __call__(self, points: torch.Tensor) -> Serialized:
        # A pipeline that rehearses must see the wait for the levels' sizes, and torch does not report one on an event.
        if not points.is_cuda or recording.get() is not None:
            return serialize(points, self._grid, self._scheme)
        if self._graphs and (cloud := self._graphs(points)):
            return cloud
        cloud = serialize(points, self._grid, self._scheme)
        self._make_room(points, voxels=sum(len(level.neighbours) for level in cloud.levels))
        return cloud

    def _make_room(self, points: torch.Tensor, voxels: int) -> None:
        from stagecast.lidar.serialization_kernels import has_kernels

        most_points, most_voxels = self._graphs.capacities if self._graphs else (0, 0)
        fits = len(points) <= most_points and voxels <= most_voxels
        if fits or not len(points) or not has_kernels(self._scheme):
            return
        most_points = max(most_points, math.ceil(len(points) * HEADROOM))
        most_voxels = max(most_voxels, math.ceil(voxels * HEADROOM))
        self._graphs = None  # gives their memory back first
        buffer = points.new_empty(most_points, points.shape[1])
        self._graphs = _Graphs(buffer, most_voxels, self._grid, self._scheme)


class _Graphs:
    """One graph sorts the points. The other fills the tables, while the host reads the levels' sizes."""

    def __init__(self, buffer: torch.Tensor, most_voxels: int, grid: VoxelGrid, scheme: Scheme) -> None:
        """`buffer` is for the points."""
        from stagecast.lidar.serialization_kernels import fill_tables, sort_points

        def sort() -> None:
            self._sorted = sort_points(buffer, grid, scheme)

        def fill() -> None:
            self._tables = fill_tables(self._sorted, scheme, most_voxels)

        self.capacities = len(buffer), most_voxels
        self._scheme = scheme
        self._points = PaddedBuffer(buffer, torch.nan)  # which lies in no cell
        # This compiles the kernels, which a recording must not wait for.
        fill_tables(sort_points(buffer, grid, scheme), scheme, most_voxels)
        pool = GraphPool(buffer.device)
        self._sorting = pool.record(sort)
        self._filling = pool.record(fill)

    def __call__(self, points: torch.Tensor) -> Serialized | None:
        """None if the frame exceeds a capacity, or has no voxel."""
        from stagecast.lidar.serialization_kernels import cut_into_levels

        most_points, most_voxels = self.capacities
        rows = len(points)
        if rows > most_points:
            return None
        self._points.fill(points)
        self._sorting.replay()
        last_numbers = self._sorted.last_numbers.to("cpu", non_blocking=True)
        has_arrived = torch.cuda.current_stream(points.device).record_event()
        self._filling.replay()
        has_arrived.synchronize()
        ends = [last + 1 for last in last_numbers.tolist()]
        return cut_into_levels(self._tables, self._scheme, ends, rows) if 0 < ends[-1] <= most_voxels else None
