"""The tables that a network needs, found by one pass, and built for each frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import nn

from stagecast.errors import DeclarationError
from stagecast.lidar.sparse import tables
from stagecast.lidar.sparse.modules import Form, Level, level_after, using
from stagecast.lidar.sparse.tables import Geometry, Shape


@dataclass(frozen=True)
class Layout:
    """Names are those of the context and of the graph's inputs."""

    name: str
    input_shape: Shape
    convolutions: dict[tuple[Level, Geometry], str]
    dense: dict[Level, str]
    limits: dict[Level, int]  # the input's first

    @classmethod
    def of(
        cls, name: str, network: nn.Module, example: tuple[torch.Tensor, ...], capacities: Sequence[int]
    ) -> "Layout":
        with using(form := Form()), torch.no_grad():
            network(*example)
        if not form.built:
            raise DeclarationError(f"stage '{name}': its module ran no sparse convolution.")
        levels = list(dict.fromkeys([(), *(level_after(*use) for use in form.built)]))
        layout = cls(
            name,
            form.input_shape,
            {use: f"{name}_table_{number}" for number, use in enumerate(form.built)},
            {level: f"{name}_cells_{levels.index(level)}" for level in form.made_dense},
            {},
        )
        for number, level in enumerate(levels):
            layout.limits[level] = min(capacities[min(number, len(capacities) - 1)], math.prod(layout.shape(level)))
        return layout

    def shape(self, level: Level) -> Shape:
        return reduce(lambda shape, geometry: geometry.output_shape(shape), level, self.input_shape)

    def axis(self, level: Level) -> str:
        return f"{self.name}_voxels_{list(self.limits).index(level)}"

    def count(self, level: Level) -> str:
        return f"{self.name}_count_{list(self.limits).index(level)}"

    def build(self, indices: torch.Tensor, count: torch.Tensor | None) -> dict[str, torch.Tensor]:
        """Every table, with at least one row, and each level's true count. Rows past `count` are padding."""
        if indices.is_cuda:
            from stagecast.lidar.sparse.table_kernels import build_tables

            return build_tables(self, indices, count)
        return self.build_eagerly(indices, count)

    def build_eagerly(self, indices: torch.Tensor, count: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        count = indices.new_tensor(len(indices)) if count is None else count
        voxels: dict[Level, torch.Tensor] = {(): indices[: int(count)]}
        tables.check_indices(voxels[()], self.input_shape)
        built = {self.count(()): count.int().view(1)}
        for (level, geometry), name in self.convolutions.items():
            target, shape = level_after(level, geometry), self.shape(level)
            if target not in voxels:
                outputs = tables.output_indices(voxels[level], shape, geometry)
                built[self.count(target)] = indices.new_full((1,), len(outputs), dtype=torch.int32)
                voxels[target] = outputs[: self.limits[target]]
            table = tables.neighbour_table(voxels[level], shape, voxels[target], geometry)
            missing = max(len(indices) if not target else 0, 1) - len(table)
            built[name] = nn.functional.pad(table, (0, 0, 0, missing), value=-1) if missing > 0 else table
        return built | {name: tables.cell_table(voxels[level], self.shape(level)) for level, name in self.dense.items()}
