"""The tables that a network needs, found by one pass, and built for each frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from stagecast.errors import DeclarationError
from stagecast.lidar.sparse import tables
from stagecast.lidar.sparse.modules import INPUT_LEVEL, Form, Level, level_after, using
from stagecast.lidar.sparse.tables import Geometry, Shape


@dataclass(frozen=True)
class Layout:
    """The strings are the tensors' names in the context, and among the graph's inputs."""

    name: str
    input_shape: Shape
    convolutions: dict[tuple[Level, Geometry], str]  # the neighbour table of each geometry on each input level
    dense: dict[Level, str]  # the table of cells of each level that is made dense
    limits: dict[Level, int]  # the most voxels of each level, starting with the input

    @classmethod
    def of(
        cls, name: str, network: nn.Module, example: tuple[torch.Tensor, ...], capacities: Sequence[int]
    ) -> "Layout":
        form = Form()
        with using(form), torch.no_grad():
            network(*example)
        if not form.built:
            raise DeclarationError(f"stage '{name}': its module ran no sparse convolution.")
        outputs = [level_after(level, geometry) for level, geometry in form.built]
        levels = list(dict.fromkeys([INPUT_LEVEL, *outputs]))
        layout = cls(
            name,
            form.input_shape,
            convolutions={use: f"{name}_table_{number}" for number, use in enumerate(form.built)},
            dense={level: f"{name}_cells_{levels.index(level)}" for level in form.made_dense},
            limits={},
        )
        for number, level in enumerate(levels):
            capacity = capacities[min(number, len(capacities) - 1)]  # the last serves for the rest
            layout.limits[level] = min(capacity, math.prod(layout.shape(level)))
        return layout

    def shape(self, level: Level) -> Shape:
        shape = self.input_shape
        for geometry in level:
            shape = geometry.output_shape(shape)
        return shape

    def axis(self, level: Level) -> str:
        """The name of the dynamic axis over the level's voxels."""
        return f"{self.name}_voxels_{list(self.limits).index(level)}"

    def count(self, level: Level) -> str:
        """The name of the tensor with the level's true number of voxels."""
        return f"{self.name}_count_{list(self.limits).index(level)}"

    def build(self, indices: torch.Tensor, count: torch.Tensor | None) -> dict[str, torch.Tensor]:
        """Every table, with at least one row, and each level's true count. Rows past `count` are padding."""
        if indices.is_cuda:
            from stagecast.lidar.sparse.table_kernels import build_tables

            return build_tables(self, indices, count)
        return self.build_eagerly(indices, count)

    def build_eagerly(self, indices: torch.Tensor, count: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        if count is None:
            count = indices.new_tensor(len(indices))
        voxels = {INPUT_LEVEL: indices[: int(count)]}
        tables.check_indices(voxels[INPUT_LEVEL], self.input_shape)
        built = {self.count(INPUT_LEVEL): count.int().view(1)}
        for (level, geometry), name in self.convolutions.items():
            target = level_after(level, geometry)
            shape = self.shape(level)
            if target not in voxels:
                outputs = tables.output_indices(voxels[level], shape, geometry)
                built[self.count(target)] = indices.new_full((1,), len(outputs), dtype=torch.int32)
                voxels[target] = outputs[: self.limits[target]]
            table = tables.neighbour_table(voxels[level], shape, voxels[target], geometry)
            # The input level's tables need a row for each row of features, padding included.
            least_rows = max(len(indices), 1) if target == INPUT_LEVEL else 1
            if len(table) < least_rows:
                table = nn.functional.pad(table, (0, 0, 0, least_rows - len(table)), value=-1)
            built[name] = table
        for level, name in self.dense.items():
            built[name] = tables.cell_table(voxels[level], self.shape(level))
        return built
