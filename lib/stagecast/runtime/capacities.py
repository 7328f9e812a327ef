"""Checking that a frame does not exceed the capacities of a model's graphs."""

from collections.abc import Sequence
from typing import Any

import torch

from stagecast.errors import InputError
from stagecast.model.stages import GraphStage, StageContext
from stagecast.runtime.backends.runner import Tensors


class Capacities:
    """Glue may pad an axis to a fixed size. It then leaves the true size in a context entry, one of `count_names`."""

    def __init__(self, model: str, graphs: Sequence[GraphStage]) -> None:
        self._model = model
        # Both are keyed by stage and axis.
        self._limits: dict[tuple[str, str], int] = {}
        self._counts: dict[tuple[str, str], str] = {}
        for graph in graphs:
            for axis, capacity in graph.capacities.items():
                self._limits[graph.name, axis] = capacity.limit
                if capacity.count:
                    self._counts[graph.name, axis] = capacity.count
        self.count_names = list(self._counts.values())

    def counts(self, context: StageContext) -> list[Any]:
        return [context[name] for name in self.count_names]

    def check_counts(self, counts: Sequence[Any]) -> None:
        for (stage, axis), count in zip(self._counts, counts, strict=True):
            self._check(stage, axis, int(count))

    def check_sizes(self, stage: GraphStage, context: StageContext) -> None:
        for name in stage.inputs:
            for position, axis in stage.onnx_dynamic_axes.get(name, {}).items():
                if axis in stage.capacities:
                    self._check(stage.name, axis, context[name].shape[position])

    def without_padding(self, stage: GraphStage, inputs: Tensors, context: StageContext) -> Tensors:
        """Cut to the true sizes, but to no less than one row. It waits for the device, once."""
        counted = {axis: context[each.count].view(1) for axis, each in stage.capacities.items() if each.count}
        sizes = dict(zip(counted, torch.cat(list(counted.values())).tolist(), strict=True))
        for axis, size in sizes.items():
            self._check(stage.name, axis, size)
        trimmed = dict(inputs)
        for name in inputs:
            for position, axis in stage.onnx_dynamic_axes.get(name, {}).items():
                if axis in sizes:
                    trimmed[name] = trimmed[name].narrow(position, 0, max(sizes[axis], 1))
        return trimmed

    def _check(self, stage: str, axis: str, size: int) -> None:
        # Glue on the GPU cannot raise without waiting for it, so it reports bad indices as a negative count.
        if size < 0:
            raise InputError(
                f"{self._model}/{stage}: {-size:,} of this frame's indices on axis '{axis}' lie outside the grid. "
                "Drop them in the stage that makes them."
            )
        limit = self._limits[stage, axis]
        if size > limit:
            raise InputError(
                f"{self._model}/{stage}: this frame has {size:,} on axis '{axis}'; the model's capacity is "
                f"{limit:,}. Raise that limit in the model's arguments, and deploy again."
            )
