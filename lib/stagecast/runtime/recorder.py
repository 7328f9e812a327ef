"""Running a model's stages in PyTorch on the CPU, to see what each graph is given."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from stagecast.errors import DeclarationError
from stagecast.model.building import batchnorm_layers, call_forward, has_forward
from stagecast.model.chain import found_in
from stagecast.model.declaration import declared_stages
from stagecast.model.samples import Sample, copied
from stagecast.model.stages import GraphStage, Stage, graph_stages
from stagecast.runtime.backends.pytorch import TorchRunner
from stagecast.runtime.backends.runner import Tensors
from stagecast.runtime.found_pipelines import open_pipeline
from stagecast.runtime.pipeline import graph_input

Calls = dict[str, list[Tensors]]  # by graph, the inputs of some of its calls in one frame


class Recorder:
    """Runs frames through the stages, and notes the shapes and types that each graph is given."""

    def __init__(
        self, model: torch.nn.Module, stages: Sequence[Stage], name: str = "model", is_sequence: bool = False
    ) -> None:
        self._graphs = {graph.name: graph for graph in graph_stages(stages)}
        self._is_sequence = is_sequence
        self._calls: Calls = {}
        self.shapes: dict[str, list[dict[str, list[int]]]] = defaultdict(list)
        self.types: dict[str, dict[str, str]] = {}
        self.predictions: Any = None  # of the first frame
        runners = {name: _Noting(graph, self._note) for name, graph in self._graphs.items()}
        self.pipeline = open_pipeline(model, stages, runners, torch.device("cpu"), name, is_sequence=is_sequence)

    @torch.no_grad()
    def record(self, sample: Sample) -> Calls:
        """Each graph's inputs, with the true counts of its padded axes.

        The last graph is often most of the work and feeds no other, so it runs for the first frame only.
        """
        context = self.pipeline.start(sample)
        self._calls = {}
        counts: dict[str, Tensors] = defaultdict(dict)
        for step in self.pipeline.steps:
            if graph := self._graphs.get(step.name):
                context.reader = graph.name
                named = [each.count for each in graph.capacities.values() if each.count]
                counts[graph.name] = {name: _copy(graph, name, context[name]) for name in named}
                is_last_graph = len(counts) == len(self._graphs)
                if is_last_graph and self.predictions is not None and not self._is_sequence:
                    self._note(graph, {name: graph_input(context[name]) for name in graph.inputs})
                    self.pipeline.check_limits(graph, context)
                    break
            step.run(context)
        else:
            predictions = self.pipeline.finish(context, [])
            if self.predictions is None:
                self.predictions = predictions
        return {name: [inputs | counts[name] for inputs in calls] for name, calls in self._calls.items()}

    def _note(self, graph: GraphStage, given: Mapping[str, Any]) -> None:
        """Of a graph that runs in a loop, the first call is kept, and the largest of the rest."""
        inputs = {name: _copy(graph, name, given[name]) for name in graph.inputs}
        first, *later = [*self._calls.get(graph.name, []), inputs]
        largest = sorted(later, key=size_of)[-1:]
        self._calls[graph.name] = [first, *largest]
        self.shapes[graph.name].append({name: list(tensor.shape) for name, tensor in inputs.items()})
        self.types[graph.name] = {name: str(tensor.dtype) for name, tensor in inputs.items()}
        if not found_in(graph):
            self.declared_shapes(graph)  # report a wrong declaration now, before it makes the module fail

    def declared_shapes(self, graph: GraphStage) -> dict[str, list[int | str]]:
        """Each input's shape, with names for its dynamic axes. Raises DeclarationError if a frame does not fit."""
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
        self._check_shared_axes(graph, declared)
        return declared

    def _check_shared_axes(self, graph: GraphStage, declared: Mapping[str, list[int | str]]) -> None:
        """Within a frame, all axes of one name must have one size."""
        for frame in self.shapes[graph.name]:
            sizes: dict[int | str, int] = {}
            for name, shape in frame.items():
                for axis, size in zip(declared[name], shape, strict=True):
                    if sizes.setdefault(axis, size) != size:
                        raise DeclarationError(
                            f"stage '{graph.name}': axis '{axis}' is {size} in '{name}' but {sizes[axis]} "
                            "elsewhere. Axes of different sizes need different names."
                        )


class _Noting(TorchRunner):
    """Runs the module, after passing its inputs to `note`."""

    def __init__(self, graph: GraphStage, note: Callable[[GraphStage, Mapping[str, Any]], None]) -> None:
        super().__init__(graph, "cpu")
        self._note = note

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        self._note(self._stage, inputs)
        return {name: _copy(self._stage, name, value) for name, value in super().__call__(inputs).items()}


def size_of(inputs: Tensors) -> int:
    return sum(sum(tensor.shape) for tensor in inputs.values())


def _copy(graph: GraphStage, name: str, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise DeclarationError(
            f"stage '{graph.name}': '{name}' is a {type(value).__name__}. A graph takes and gives only tensors."
        )
    return value.clone()


@torch.no_grad()
def fit_batchnorm_statistics(model: torch.nn.Module, samples: Iterable[Sample]) -> None:
    """Give seeded weights the statistics of real frames; without them a deep network's signal dies out."""
    run: Callable[[Sample], Any]
    if has_forward(model):
        run = partial(call_forward, model)
    else:
        stages = declared_stages(model) or ()
        run = Recorder(model, stages).pipeline
    layers = batchnorm_layers(model)
    if not layers:
        return
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.train()
        layer.momentum = None  # the plain average over all frames
    for sample in samples:
        run(copied(sample))
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.eval()
        layer.momentum = momentum
