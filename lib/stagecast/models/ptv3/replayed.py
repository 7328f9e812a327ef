"""One level's blocks as CUDA graphs, since launching their kernels takes the host longer than the GPU runs them.

Every level has a size of its own in each frame. A graph of the whole network would be needed for each combination
of sizes, but a level on its own needs only a few.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial

import torch

from stagecast.lidar.levels import Level
from stagecast.runtime.backends.cuda_graphs import GraphPool

# Takes features to overwrite, their tables, how many of the rows are real, and the first block's skip.
Work = Callable[[torch.Tensor, Level, torch.Tensor, torch.Tensor | None], None]


def padded_windows(count: int) -> int:
    """The next of 1, 2, ..., 8, 10, 12, 14, 16, 20, ...: less than a fifth is padding."""
    step = 1 << max(count.bit_length() - 3, 0)
    return math.ceil(count / step) * step


def rows_in_use(x: torch.Tensor, level: Level) -> int:
    """The voxels; or more, if a caller gives more windows than they fill."""
    _, windows, size = level.windows.shape
    return max(len(x), (windows - 1) * size + 1)


class ReplayedLevels:
    """The levels of one network. A frame records at most one graph, since each recording takes milliseconds."""

    def __init__(self) -> None:
        self._levels: dict[Hashable, _LevelBuffers] = {}
        self._pool: GraphPool | None = None
        self._last_recorded: Hashable = None  # the level that recorded, until the next frame reaches it

    def run(self, key: Hashable, work: Work, x: torch.Tensor, level: Level, skip: torch.Tensor | None) -> torch.Tensor:
        """`work` on the level that `key` names. It may overwrite `x`, and the result is valid until the next frame.

        For one key, `work` and whether there is a skip must always be the same.
        """
        if key == self._last_recorded:
            self._last_recorded = None
        # A single window is as long as its level, so no size would come twice.
        is_one_window = level.windows.shape[1] == 1
        if not x.is_cuda or is_one_window or torch.cuda.is_current_stream_capturing():
            work(x, level, level.places.new_full((1,), rows_in_use(x, level)), skip)
            return x

        if key not in self._levels or not self._levels[key].fits(x, level):
            self._levels[key] = _LevelBuffers(x, level)
        buffers = self._levels[key]
        result = buffers.fill(x, level, skip)
        windows = padded_windows(_windows_needed(x, level))
        if windows in buffers.graphs:
            buffers.graphs[windows].replay()
            return result

        # Recording runs nothing, so this call both gives the frame's result and compiles what is recorded.
        run_on_buffers = partial(work, *buffers.arguments(level, windows))
        run_on_buffers()
        if self._last_recorded is None:
            self._pool = self._pool or GraphPool(x.device)
            buffers.graphs[windows] = self._pool.record(run_on_buffers)
            self._last_recorded = key
        return result


class _LevelBuffers:
    """What one level's graphs of all sizes share. Rows past a frame's own hold anything, and no real row reads them."""

    def __init__(self, x: torch.Tensor, level: Level) -> None:
        curves, _, self._window = level.windows.shape
        # Room to spare, since a larger frame needs new buffers and graphs.
        windows = padded_windows(_windows_needed(x, level) * 5 // 4)
        rows = windows * self._window
        self._x = x.new_zeros(rows, x.shape[1])
        self._count = level.places.new_zeros(1)
        self._neighbours = level.neighbours.new_zeros(rows, level.neighbours.shape[1])
        self._windows = level.windows.new_zeros(curves, windows, self._window)
        self._places = level.places.new_zeros(curves, rows)
        self._skip: torch.Tensor | None = None
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by the padded number of windows

    def fits(self, x: torch.Tensor, level: Level) -> bool:
        is_alike = x.dtype == self._x.dtype and level.windows.shape[2] == self._window
        return is_alike and _windows_needed(x, level) <= self._windows.shape[1]

    def fill(self, x: torch.Tensor, level: Level, skip: torch.Tensor | None) -> torch.Tensor:
        """Returns the copy of `x`."""
        rows = len(x)
        if skip is not None:
            if self._skip is None:
                self._skip = torch.zeros_like(self._x)
            self._skip[:rows] = skip
        self._neighbours[:rows] = level.neighbours
        self._windows[:, : level.windows.shape[1]] = level.windows
        self._places[:, :rows] = level.places
        self._count.fill_(rows_in_use(x, level))
        return self._x[:rows].copy_(x)

    def arguments(self, level: Level, windows: int) -> tuple[torch.Tensor, Level, torch.Tensor, torch.Tensor | None]:
        """Those of `Work`, cut to this many windows."""
        end = windows * self._window
        tables = level._replace(
            neighbours=self._neighbours[:end], windows=self._windows[:, :windows], places=self._places[:, :end]
        )
        skip = None if self._skip is None else self._skip[:end]
        return self._x[:end], tables, self._count, skip


def _windows_needed(x: torch.Tensor, level: Level) -> int:
    _, windows, size = level.windows.shape
    return max(windows, math.ceil(len(x) / size))
