"""One level's blocks as CUDA graphs, since launching their kernels takes the host longer than the GPU runs them.

Every level has a size of its own in each frame. A graph of the whole network would be needed for each combination
of sizes, but a level on its own needs only a few.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from stagecast.lidar.levels import Level
from stagecast.lidar.sparse.tile_kernels import Tiles, group_into_tiles
from stagecast.runtime.backends.branches import start_after
from stagecast.runtime.backends.cuda_graphs import GraphPool

# The sizes that get a graph, as multiples of the first frame's. Most frames are close to that one.
RECORDED_SIZES = (1.6, 1.25, 1.1, 1, 0.9, 0.75, 0.5, 0.25)


class BlockTables(NamedTuple):
    """What a level's blocks read. `windows` and `places` are as in `Level`."""

    tiles: Tiles
    windows: torch.Tensor
    places: torch.Tensor
    row_count: torch.Tensor  # [1]; the kernels skip the rows and the windows that start past it

    @classmethod
    def of(cls, level: Level) -> BlockTables:
        _, windows, size = level.windows.shape
        row_count = level.places.new_full((1,), max(len(level.neighbours), windows * size))
        return cls(group_into_tiles(level.neighbours, None), level.windows, level.places, row_count)

    def first_windows(self, windows: int) -> BlockTables:
        rows = windows * self.windows.shape[2]
        tiles = self.tiles._replace(order=self.tiles.order[:rows])
        return BlockTables(tiles, self.windows[:, :windows], self.places[:, :rows], self.row_count)


# Takes features to overwrite, their tables, and the first block's skip.
Work = Callable[[torch.Tensor, BlockTables, torch.Tensor | None], None]


class Pools(NamedTuple):
    """Two, because one level's tiles are made while another's blocks run."""

    blocks: GraphPool
    tiles: GraphPool


def can_replay(x: torch.Tensor, level: Level) -> bool:
    """A level of one window has a window size of its own in every frame, so no graph would be used twice.

    Only the checks at a profile's edges give a level more or fewer windows than its voxels fill.
    """
    _, windows, size = level.windows.shape
    if not x.is_cuda or torch.cuda.is_current_stream_capturing():
        return False
    return windows > 1 and windows == math.ceil(len(x) / size)


class ReplayedLevel:
    """Graphs of several sizes, on shared buffers. Rows past a frame's own are stale, and no real row reads them.

    All are recorded at once, so that no later frame waits for a recording unless it outgrows the buffers.
    """

    def __init__(self, work: Work, x: torch.Tensor, level: Level, has_skip: bool, pools: Pools) -> None:
        curves, needed, self._window = level.windows.shape
        sizes = {math.ceil(needed * share) for share in RECORDED_SIZES}
        largest_first = sorted(sizes - {1}, reverse=True)  # a single window is never replayed
        rows = largest_first[0] * self._window
        self._x = x.new_zeros(rows, x.shape[1])
        self._skip = torch.zeros_like(self._x) if has_skip else None
        self._neighbours = level.neighbours.new_zeros(rows, level.neighbours.shape[1])
        self._tables = BlockTables(
            Tiles.empty(rows, x.device),
            windows=level.windows.new_zeros(curves, largest_first[0], self._window),
            places=level.places.new_zeros(curves, rows),
            row_count=level.places.new_zeros(1),
        )

        grouping = partial(group_into_tiles, self._neighbours, self._tables.row_count, out=self._tables.tiles)
        runs = {windows: partial(work, *self._arguments(windows)) for windows in largest_first}
        # These compile the kernels, which a recording must not wait for.
        grouping()
        runs[needed]()
        self._grouping = pools.tiles.record(grouping)
        # The smaller graphs then fit into the working memory of the largest.
        self._graphs = {windows: pools.blocks.record(run) for windows, run in runs.items()}

    def fits(self, x: torch.Tensor, level: Level) -> bool:
        _, windows, size = level.windows.shape
        return x.dtype == self._x.dtype and size == self._window and windows <= max(self._graphs)

    def __call__(
        self, x: torch.Tensor, level: Level, skip: torch.Tensor | None, level_is_ready: torch.cuda.Event
    ) -> torch.Tensor:
        """The result is valid until the next call.

        The host runs ahead of the GPU, so the tables are taken in while an earlier level still computes.
        """
        taking_in = start_after(level_is_ready, partial(self._take_in, level), x.device)
        rows = len(x)
        result = self._x[:rows].copy_(x)
        if self._skip is not None and skip is not None:
            self._skip[:rows] = skip
        taking_in.wait()
        needed = level.windows.shape[1]
        self._graphs[min(windows for windows in self._graphs if windows >= needed)].replay()
        return result

    def _take_in(self, level: Level) -> None:
        rows = len(level.neighbours)
        self._neighbours[:rows] = level.neighbours
        self._tables.row_count.fill_(rows)
        self._grouping.replay()
        self._tables.windows[:, : level.windows.shape[1]] = level.windows
        self._tables.places[:, :rows] = level.places

    def _arguments(self, windows: int) -> tuple[torch.Tensor, BlockTables, torch.Tensor | None]:
        """The arguments of `Work`: the buffers, cut to this many windows."""
        rows = windows * self._window
        skip = None if self._skip is None else self._skip[:rows]
        return self._x[:rows], self._tables.first_windows(windows), skip
