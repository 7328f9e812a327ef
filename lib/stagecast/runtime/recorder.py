"""Running a model's stages in PyTorch on the CPU, to see what each graph is given."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from stagecast.errors import DeclarationError
from stagecast.model.building import batchnorm_layers, call_forward, has_forward
from stagecast.model.declaration import declared_stages
from stagecast.model.stages import GraphStage, Stage, graph_stages
from stagecast.runtime.backends.pytorch import TorchRunner
from stagecast.runtime.backends.runner import Tensors
from stagecast.runtime.pipeline import StagedPipeline


class Recorder:
    def __init__(self, model: torch.nn.Module, stages: Sequence[Stage], name: str = "model") -> None:
        self._graphs = {graph.name: graph for graph in graph_stages(stages)}
        runners = {name: TorchRunner(graph, "cpu") for name, graph in self._graphs.items()}
        self.pipeline = StagedPipeline(model, stages, runners, torch.device("cpu"), name)
        self.shapes: dict[str, list[dict[str, list[int]]]] = defaultdict(list)
        self.types: dict[str, dict[str, str]] = {}
        self.predictions: Any = None  # of the first frame

    @torch.no_grad()
    def record(self, sample: Tensors) -> dict[str, Tensors]:
        """Each graph's inputs, with the true counts of its padded axes.

        The last graph is often most of the work and feeds no other, so it runs for the first frame only.
        """
        context = self.pipeline.start(sample)
        recorded = {}
        for step in self.pipeline.steps:
            graph = self._graphs.get(step.name)
            if graph is None:
                step.run(context)
                continue
            context.reader = graph.name
            names = [*graph.inputs, *(each.count for each in graph.capacities.values() if each.count)]
            recorded[graph.name] = inputs = {name: _copy(graph, name, context[name]) for name in names}
            self.shapes[graph.name].append({name: list(inputs[name].shape) for name in graph.inputs})
            self.types[graph.name] = {name: str(inputs[name].dtype) for name in graph.inputs}
            self.declared_shapes(graph)
            if len(recorded) == len(self._graphs) and self.predictions is not None:
                self.pipeline.check_limits(graph, context)
                return recorded
            step.run(context)
            for name in graph.outputs:
                _copy(graph, name, context[name])
        self.predictions = self.pipeline.finish(context, [])
        return recorded

    def declared_shapes(self, graph: GraphStage) -> dict[str, list[int | str]]:
        """Each input's shape, with names for its dynamic axes. The frames must bear the declaration out."""
        first, *others = self.shapes[graph.name]
        declared: dict[str, list[int | str]] = {}
        for name, shape in first.items():
            axes = graph.onnx_dynamic_axes.get(name, {})
            if outside := [axis for axis in axes if not 0 <= axis < len(shape)]:
                raise DeclarationError(
                    f"stage '{graph.name}': axis {outside[0]} of '{name}' is declared dynamic, but its shape is "
                    f"{shape}. Number its axes from 0 to {len(shape) - 1}."
                )
            declared[name] = [axes.get(axis, size) for axis, size in enumerate(shape)]
            for other in (frame[name] for frame in others):
                if [axes.get(axis, size) for axis, size in enumerate(other)] != declared[name]:
                    raise DeclarationError(
                        f"stage '{graph.name}': '{name}' is {shape} in one frame and {other} in another. Declare "
                        f"the axis that varies, as in onnx_dynamic_axes={{'{name}': {{0: 'rows'}}}}."
                    )
        for frame in self.shapes[graph.name]:
            sizes: dict[int | str, int] = {}
            for name, shape in frame.items():
                for axis, size in zip(declared[name], shape, strict=True):
                    if sizes.setdefault(axis, size) != size:
                        raise DeclarationError(
                            f"stage '{graph.name}': axis '{axis}' is {size} in '{name}' but {sizes[axis]} "
                            "elsewhere. Axes of different sizes need different names."
                        )
        return declared


def _copy(graph: GraphStage, name: str, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise DeclarationError(
            f"stage '{graph.name}': '{name}' is a {type(value).__name__}. A graph takes and gives only tensors."
        )
    return value.clone()


@torch.no_grad()
def fit_batchnorm_statistics(model: torch.nn.Module, samples: Iterable[Tensors]) -> None:
    """Give seeded weights the statistics of real frames; without them a deep network's signal dies out."""
    run = partial(call_forward, model) if has_forward(model) else Recorder(model, declared_stages(model) or ()).pipeline
    layers = batchnorm_layers(model)
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.train().momentum = None  # the plain average over all frames
    for sample in samples if layers else ():
        run({name: tensor.clone() for name, tensor in sample.items()})
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.eval().momentum = momentum
