"""One level's blocks as CUDA graphs, since launching their kernels takes the host longer than the GPU runs them.

Every level has a size of its own in each frame. A graph of the whole network would be needed for each combination
of sizes, but a level on its own needs only a few.
"""

import math
from collections.abc import Callable
from functools import partial

import torch

from stagecast.lidar.levels import Level
from stagecast.runtime.backends.cuda_graphs import GraphPool

# Takes features to overwrite, their tables, how many of the rows are real, and the first block's skip.
Work = Callable[[torch.Tensor, Level, torch.Tensor, torch.Tensor | None], None]
# The sizes that get a graph, as multiples of the first frame's. Most frames are close to that one.
RECORDED_SIZES = (1.6, 1.25, 1.1, 1, 0.9, 0.75, 0.5, 0.25)


def rows_in_use(x: torch.Tensor, level: Level) -> int:
    """The row count for the kernels: the voxels, or enough to reach the last window if a frame has spare windows."""
    _, windows, size = level.windows.shape
    return max(len(x), (windows - 1) * size + 1)


class ReplayedLevel:
    """Graphs of several sizes, on shared buffers. Rows past a frame's own are stale, and no real row reads them.

    All are recorded at once, so that no later frame waits for a recording unless it outgrows the buffers.
    """

    def __init__(self, work: Work, x: torch.Tensor, level: Level, has_skip: bool, pool: GraphPool) -> None:
        curves, _, self._window = level.windows.shape
        needed = _windows_needed(x, level)
        sizes = {math.ceil(needed * share) for share in RECORDED_SIZES}
        largest_first = sorted(sizes - {1}, reverse=True)  # a single window is never replayed
        rows = largest_first[0] * self._window
        self._x = x.new_zeros(rows, x.shape[1])
        self._skip = torch.zeros_like(self._x) if has_skip else None
        self._count = level.places.new_zeros(1)
        self._neighbours = level.neighbours.new_zeros(rows, level.neighbours.shape[1])
        self._windows = level.windows.new_zeros(curves, largest_first[0], self._window)
        self._places = level.places.new_zeros(curves, rows)

        runs = {windows: partial(work, *self._arguments(level, windows)) for windows in largest_first}
        runs[needed]()  # it compiles the kernels, which a recording must not wait for
        # The smaller graphs then fit into the working memory of the largest.
        self._graphs = {windows: pool.record(run) for windows, run in runs.items()}

    def fits(self, x: torch.Tensor, level: Level) -> bool:
        is_alike = x.dtype == self._x.dtype and level.windows.shape[2] == self._window
        return is_alike and _windows_needed(x, level) <= max(self._graphs)

    def __call__(self, x: torch.Tensor, level: Level, skip: torch.Tensor | None) -> torch.Tensor:
        """The result is valid until the next call."""
        rows = len(x)
        result = self._x[:rows].copy_(x)
        if self._skip is not None and skip is not None:
            self._skip[:rows] = skip
        self._neighbours[:rows] = level.neighbours
        self._windows[:, : level.windows.shape[1]] = level.windows
        self._places[:, :rows] = level.places
        self._count.fill_(rows_in_use(x, level))
        needed = _windows_needed(x, level)
        self._graphs[min(windows for windows in self._graphs if windows >= needed)].replay()
        return result

    def _arguments(self, level: Level, windows: int) -> tuple[torch.Tensor, Level, torch.Tensor, torch.Tensor | None]:
        """The arguments of `Work`: the buffers, cut to this many windows."""
        end = windows * self._window
        tables = level._replace(
            neighbours=self._neighbours[:end], windows=self._windows[:, :windows], places=self._places[:, :end]
        )
        skip = None if self._skip is None else self._skip[:end]
        return self._x[:end], tables, self._count, skip


def _windows_needed(x: torch.Tensor, level: Level) -> int:
    _, windows, size = level.windows.shape
    return max(windows, math.ceil(len(x) / size))
