"""One level's blocks as CUDA graphs, since launching their kernels takes the host longer than the GPU runs them.

Every level has a size of its own in each frame. A graph of the whole network would be needed for each combination
of sizes, but a level on its own needs only a few.
"""

from collections.abc import Callable

import torch

from stagecast.lidar.levels import Level
from stagecast.runtime.backends.cuda_graphs import GraphPool

# Takes features to overwrite, their tables, how many of the rows are real, and the first block's skip.
Work = Callable[[torch.Tensor, Level, torch.Tensor, torch.Tensor | None], None]


def padded_windows(count: int) -> int:
    """The next of 1, 2, ..., 8, 10, 12, 14, 16, 20, ...: less than a fifth is padding."""
    step = 1 << max(count.bit_length() - 3, 0)
    return -(-count // step) * step


def rows_in_use(x: torch.Tensor, level: Level) -> int:
    """The voxels; or more, if a caller gives more windows than they fill."""
    _, windows, size = level.windows.shape
    return max(len(x), (windows - 1) * size + 1)


class ReplayedLevel:
    """Buffers that the graphs of all sizes share. Rows past a frame's own hold anything, and no real row reads them."""

    def __init__(self, x: torch.Tensor, level: Level, pool: GraphPool) -> None:
        curves, _, self._window = level.windows.shape
        # Room to spare, since a larger frame needs new buffers and graphs.
        windows = padded_windows(self._windows_for(x, level) * 5 // 4)
        rows = windows * self._window
        self._x, self._count = x.new_zeros(rows, x.shape[1]), level.places.new_zeros(1)
        self._neighbours = level.neighbours.new_zeros(rows, level.neighbours.shape[1])
        self._windows = level.windows.new_zeros(curves, windows, self._window)
        self._places = level.places.new_zeros(curves, rows)
        self._skip: torch.Tensor | None = None
        self._pool = pool
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def fits(self, x: torch.Tensor, level: Level) -> bool:
        is_alike = x.dtype == self._x.dtype and level.windows.shape[2] == self._window
        return is_alike and self._windows_for(x, level) <= self._windows.shape[1]

    def __call__(self, work: Work, x: torch.Tensor, level: Level, skip: torch.Tensor | None) -> torch.Tensor:
        """The result is valid until the next call. `work`, and whether there is a skip, must always be the same."""
        rows, windows = len(x), level.windows.shape[1]
        result = self._x[:rows].copy_(x)
        if skip is not None:
            self._skip = torch.zeros_like(self._x) if self._skip is None else self._skip
            self._skip[:rows] = skip
        self._neighbours[:rows] = level.neighbours
        self._windows[:, :windows] = level.windows
        self._places[:, :rows] = level.places
        self._count.fill_(rows_in_use(x, level))
        padded = padded_windows(self._windows_for(x, level))
        if padded in self._graphs:
            self._graphs[padded].replay()
            return result

        end = padded * self._window
        tables = level._replace(
            neighbours=self._neighbours[:end], windows=self._windows[:, :padded], places=self._places[:, :end]
        )
        arguments = self._x[:end], tables, self._count, None if self._skip is None else self._skip[:end]
        # Recording runs nothing, so this call both gives the frame's result and compiles what is recorded.
        work(*arguments)
        self._graphs[padded] = self._pool.record(lambda: work(*arguments))
        return result

    def _windows_for(self, x: torch.Tensor, level: Level) -> int:
        return max(level.windows.shape[1], -(-len(x) // self._window))
