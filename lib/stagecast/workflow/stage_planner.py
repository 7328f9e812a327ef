"""Running a list of stages on the frames, and writing down each graph's declaration and module."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from stagecast.model.building import has_forward
from stagecast.model.chain import found_in
from stagecast.model.declaration import with_options
from stagecast.model.samples import Sample
from stagecast.model.stages import GraphStage, Stage, graph_stages, validate_stages
from stagecast.runtime.backends.pytorch import TorchRunner
from stagecast.runtime.carried import CARRIED
from stagecast.runtime.recorder import Recorder, size_of
from stagecast.runtime.records import GraphPlan
from stagecast.verify.comparison import Frame, Reference
from stagecast.verify.edge_frames import at_other_sizes, refusal
from stagecast.verify.reference import forward_predictor, named
from stagecast.workflow.fingerprints import Program, tensors_of, values_hash, weights_hash
from stagecast.workflow.job import Job
from stagecast.workflow.paths import Work
from stagecast.workflow.planned import PlannedModule, listed_frames
from stagecast.workflow.recording import CALIBRATE, Recording
from stagecast.workflow.settings import PlanSettings


class PlannedStages(NamedTuple):
    stages: Sequence[Stage]
    declarations: dict[str, GraphPlan]
    predictions: dict[str, Any]  # of one frame
    computed: str  # a hash of those, and of what `forward` gives for that frame


class StagePlanner:
    """`trained_ranges` are the checkpoint's INT8 ranges, by graph. `restart` resets a model that keeps state."""

    def __init__(
        self,
        job: Job,
        settings: PlanSettings,
        model: torch.nn.Module,
        recording: Recording,
        trained_ranges: Mapping[str, dict[str, float]],
        restart: Callable[[], None],
    ) -> None:
        self._job = job
        self._settings = settings
        self._model = model
        self._recording = recording
        self._trained_ranges = trained_ranges
        self._restart = restart
        self._work = Work(job.model)

    def plan(self, declared: Sequence[Stage]) -> PlannedStages:
        """Record what each graph is given, and write down its declaration and its module."""
        stages = validate_stages(with_options(declared, self._settings.stages))
        if not found_in(stages[0]):
            carried: dict[str, Any] = getattr(self._model, CARRIED, dict)()
            validate_stages(stages, [*self._first_sample(), *carried])
        graphs = graph_stages(stages)
        recorder = self._recording.record_inputs(self._model, stages)
        predictions = named(recorder.predictions)
        with self._job.watcher.watching("code"):
            declarations = {graph.name: self._declare(graph, recorder) for graph in graphs}
            traces = {graph.name: self._trace(graph, declarations[graph.name]) for graph in graphs}
            computed = self._predictions_hash(predictions)
        code = self._job.watcher.dependencies("code").content()
        for graph in graphs:
            program, outputs = traces[graph.name]
            weights = self._weights_hash(graph, graphs)
            module = PlannedModule(
                factory=self._settings.model, code=code, weights=weights, program=program, computed=outputs
            )
            self._job.write(module, self._work.module(graph.name))
            self._job.write(declarations[graph.name], self._work.declaration(graph.name))
        return PlannedStages(stages, declarations, predictions, computed)

    def _first_sample(self) -> Sample:
        return next(self._recording.samples(CALIBRATE))

    def _weights_hash(self, graph: GraphStage, graphs: Sequence[GraphStage]) -> str:
        if found_in(graph):  # a tensor that it reaches by a closure shows in the hash of its outputs
            return values_hash(tensors_of(graph.module))
        return weights_hash(graph, graphs, self._model)

    def _declare(self, graph: GraphStage, recorder: Recorder) -> GraphPlan:
        # The largest frame is traced: an exporter takes a size of 0 or 1 for a constant.
        sizes = [size_of(safetensors.torch.load_file(file)) for file in self._calibration_files(graph)]
        declaration = GraphPlan(
            inputs=recorder.declared_shapes(graph),
            outputs=list(graph.outputs),
            output_fields=dict(graph.output_fields),
            dynamic_axes={name: dict(axes) for name, axes in graph.onnx_dynamic_axes.items()},
            capacities=dict(graph.capacities),
            caveats=dict(graph.caveats),
            fallback_backends=[str(backend) for backend in graph.torch_fallback_backends],
            half_borders=list(graph.half_borders),
            channels_last=list(graph.channels_last),
            half_operators=list(graph.half_operators),
            unordered_by=graph.unordered_by,
            has_accelerated=graph.accelerated is not None,
            shapes_seen=recorder.shapes[graph.name],
            example=sizes.index(max(sizes)),
            input_types=recorder.types[graph.name],
            trained_ranges=self._trained_ranges.get(graph.name, {}) if self._trained_ranges else None,
            found=found_in(graph),
            loaded_by=graph.loaded_by,
        )
        if declaration.found and not declaration.found.is_whole_model:
            declaration.seen_ends = self._refused_ends(graph, declaration)
        return declaration

    def _refused_ends(self, graph: GraphStage, declaration: GraphPlan) -> list[str]:
        """The ends of the default profile, "min" and "max", at which the module does not run.

        Some sizes belong together, as those of a feature pyramid do. TensorRT builds no profile that breaks such a
        relation, so these ends are set to sizes that were seen.
        """
        example_file = self._calibration_files(graph)[declaration.example]
        example = Frame("", partial(safetensors.torch.load_file, example_file))
        module = Reference(TorchRunner(graph, "cpu"), remember=False)
        ends = zip(("min", "max"), at_other_sizes(example, graph.inputs, declaration.profile({})), strict=False)
        return [end for end, frame in ends if refusal(module, frame)]

    def _calibration_files(self, graph: GraphStage) -> list[Path]:
        return listed_frames(self._work.frames(CALIBRATE, graph.name))

    def _trace(self, graph: GraphStage, declaration: GraphPlan) -> tuple[str, str]:
        """Hashes of the operators that the module runs on its example, and of what it gives."""
        inputs = safetensors.torch.load_file(self._calibration_files(graph)[declaration.example])
        runner = TorchRunner(graph, "cpu")
        torch.manual_seed(0)
        with Program([*inputs.values(), *tensors_of(graph.module).values()]) as program:
            outputs = runner(inputs)
        return program.digest(), values_hash(outputs)

    def _predictions_hash(self, predictions: dict[str, Any]) -> str:
        """A hash of what the stages and `forward` give for one frame."""
        results = [predictions]
        if has_forward(self._model):
            forward = forward_predictor(self._model, torch.device("cpu"), list(predictions))
            results.append(forward(self._first_sample()))
            self._restart()
        return values_hash(results)
