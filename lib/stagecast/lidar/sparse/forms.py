"""Running a sparse network on tables that a TorchStage supplies: in standard operators, or in Triton."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from stagecast.lidar.sparse import tables
from stagecast.lidar.sparse.layout import Layout
from stagecast.lidar.sparse.modules import INPUT_LEVEL, Form, SparseConv3d, SparseTensor, level_after
from stagecast.lidar.sparse.tables import Geometry
from stagecast.runtime.backends.branches import Branch, start_beside


class GivenTables(Form):
    """Reads each layer's table from `given`, and exports as Gather and Gemm."""

    def __init__(self, layout: Layout, given: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._layout = layout
        self._given = given

    def begin(self, x: SparseTensor) -> None:
        """The indices were checked when the tables were built."""

    def neighbours(self, x: SparseTensor, geometry: Geometry) -> tuple[torch.Tensor, Any]:
        return x.indices, self._given[self._layout.convolutions[x.level, geometry]]

    def dense(self, x: SparseTensor) -> torch.Tensor:
        return tables.look_up(x.features, self._given[self._layout.dense[x.level]])


class TritonTables(GivenTables):
    """An implicit GEMM that stops at each level's true count. Rows past it are left unwritten.

    The tables of submanifold 3 x 3 x 3 convolutions are grouped into tiles, which lets the product skip absent
    neighbours. The grouping is worth its time because several layers share each table.
    """

    def __init__(self, layout: Layout, given: Mapping[str, torch.Tensor]) -> None:
        from stagecast.lidar.sparse.tile_kernels import VOLUME, group_into_tiles

        super().__init__(layout, given)
        device = given[layout.count(INPUT_LEVEL)].device
        # `build_tables` leaves the later levels' tables on a branch, which this empty one follows.
        self._later_tables = start_beside(lambda: None, device)
        self._tiles = {}
        for (level, geometry), name in layout.convolutions.items():
            if geometry.submanifold and geometry.volume == VOLUME.value:
                grouping = partial(group_into_tiles, given[name], given[layout.count(level)])
                is_needed_now = level == INPUT_LEVEL
                self._tiles[level, geometry] = Branch(grouping()) if is_needed_now else start_beside(grouping, device)

    def neighbours(self, x: SparseTensor, geometry: Geometry) -> tuple[torch.Tensor, Any]:
        indices, table = super().neighbours(x, geometry)
        if tiles := self._tiles.get((x.level, geometry)):
            table = tiles.wait()
        elif level_after(x.level, geometry) != INPUT_LEVEL:
            self._later_tables.wait()
        count = self._given[self._layout.count(level_after(x.level, geometry))]
        return indices, (table, count)

    def multiply(
        self, conv: SparseConv3d, features: torch.Tensor, table: Any, residual: torch.Tensor | None, relu: bool
    ) -> torch.Tensor:
        from stagecast.lidar.sparse.gemm_kernel import implicit_gemm

        neighbours, count = table
        return implicit_gemm(conv, features, neighbours, count, residual, relu)

    def dense(self, x: SparseTensor) -> torch.Tensor:
        from stagecast.lidar.gather_kernel import gather_rows

        self._later_tables.wait()
        cells = self._given[self._layout.dense[x.level]]
        # A bird's-eye map makes such a last axis part of its channels, which then needs no copy.
        is_two_deep = x.spatial_shape[-1] == 2
        return gather_rows(x.features, cells.view(-1, 2) if is_two_deep else cells)
