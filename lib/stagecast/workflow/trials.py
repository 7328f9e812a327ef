"""Running a choice of quantized layers on ONNX Runtime, beside the model in PyTorch."""

import math
import tempfile
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

import torch

from stagecast.model.config import AUTO, Verification
from stagecast.model.samples import copied
from stagecast.model.split import Part
from stagecast.model.stages import Backend, GraphStage, graph_stages
from stagecast.runtime.backends.onnx_runtime import OnnxRunner
from stagecast.runtime.backends.pytorch import TorchRunner
from stagecast.runtime.backends.runner import Runner, Tensors
from stagecast.runtime.found_pipelines import GluedPipeline, open_pipeline
from stagecast.runtime.pipeline import StagedPipeline
from stagecast.runtime.recorder import Recorder
from stagecast.runtime.records import Choice, Plan
from stagecast.verify.comparison import Comparison, Frame, Reference, rounded_references
from stagecast.verify.gates import Gates
from stagecast.verify.graph_outputs import GraphOutputs
from stagecast.verify.limits import coarsest
from stagecast.verify.measurements import Check, Role
from stagecast.verify.pipeline_checks import frame_of, paired_metric, pipeline_check
from stagecast.verify.reference import naming
from stagecast.verify.rounding import Predictor
from stagecast.verify.task import Task
from stagecast.workflow.job import Job
from stagecast.workflow.paths import PROJECT
from stagecast.workflow.planned import PlannedModel
from stagecast.workflow.rebuilding import planned_stages, planned_task, recorded_samples
from stagecast.workflow.shipping import GraphShipper

SENSITIVITY_FRAMES = 4  # few, since every layer is tried on them
STAGE_GATE_FRAMES = 8
CPU = torch.device("cpu")
Choices = Mapping[str, Choice]


class Trials:
    """`model` is the planned model's file, and `samples` the list of the calibration frames."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        model: Path,
        samples: Path,
        shippers: Mapping[str, GraphShipper],
        verification: Verification,
    ) -> None:
        self._job = job
        self._prediction_names = plan.predictions
        self._shippers = shippers
        self._gates = Gates.of(plan, verification, AUTO)
        planned = PlannedModel.read(model)
        job.expect_code(planned.code)
        self._model, self._stages = planned_stages(job.model, planned, plan.graphs)
        self.task = planned_task(job, planned, self._model)
        self._graphs = graph_stages(self._stages)
        self._calibration = list(recorded_samples(samples).values())[:SENSITIVITY_FRAMES]
        self._latest_runners: dict[str, tuple[Choice, OnnxRunner]] = {}
        self._frames: dict[int, Frame] = {}

        self._torch: dict[str, Runner] = {graph.name: TorchRunner(graph, CPU) for graph in self._graphs}
        self._is_glued = isinstance(self._pipeline(self._torch), GluedPipeline)
        self._whole = Reference(naming(self._pipeline(self._torch), self._prediction_names))
        self._last_outputs = Reference(partial(self._up_to_last_graph, self._torch))
        self._modules = {name: Reference(runner) for name, runner in self._torch.items()}
        self._rounded = cache(lambda reference, precision: rounded_references(reference.predict, precision))
        self._recorder = Recorder(self._model, self._stages)
        self._stage_frames = cache(self._record)

    def output_error(self, choices: Choices) -> float:
        """How far the last graph's outputs move on average, as a share of their size.

        A stage with no quantized layer runs in PyTorch, so that only the chosen layers count.
        """
        runners = dict(self._torch)
        for graph in self._graphs:
            if choices[graph.name].layers:
                runners[graph.name] = self._runner(graph, choices[graph.name])
        last = self._graphs[-1]
        check = _stage_check(last, "fp32")
        task = Task() if self._is_glued else self._outputs_of(last)
        Comparison(check, self._last_outputs, task).run(self._calibration, partial(self._up_to_last_graph, runners))
        compared = [each for name, each in check.outputs.items() if name not in self._gates.caveats]
        if any(each.fault for each in compared):
            return 1.0
        errors = [each.sum_abs / (each.scale or 1) / max(each.elements, 1) for each in compared if each.is_float]
        if errors:
            return sum(errors) / len(errors)
        # Where every output is an integer, the share of wrong elements stands in.
        return sum(each.unequal / max(each.elements, 1) for each in compared)

    def gate_share(self, choices: Choices, part: Part) -> float:
        """The largest ratio of a difference to its gate, so that above 1 a gate fails.

        It covers each stage's outputs, the predictions and the metric.
        """
        frames = [self._frame(part, index) for index in part.indices]
        runners = {graph.name: self._runner(graph, choices[graph.name]) for graph in self._graphs}
        precisions = {name: choice.precision if choice.layers else "fp16" for name, choice in choices.items()}
        of_stages = 0.0
        for graph in self._graphs:
            check = _stage_check(graph, precisions[graph.name])
            inputs = []
            for frame in frames[:STAGE_GATE_FRAMES]:
                inputs += self._stage_frames(frame).get(graph.name, [])
            comparison = Comparison(check, self._modules[graph.name], self._outputs_of(graph))
            of_stages = max(of_stages, self._gate_share_of(comparison, inputs, runners[graph.name]))
        if of_stages > 1:  # it has failed already, and the whole pipeline is slow to run
            return of_stages
        check = pipeline_check(Role.BACKEND, "pytorch", "a trial", coarsest([*precisions.values()]), self.task)
        metric = paired_metric(self._gates.settings.metric, PROJECT, self.task)
        comparison = Comparison(check, self._whole, self.task, metric)
        predictor = naming(self._pipeline(runners), self._prediction_names)
        return max(of_stages, self._gate_share_of(comparison, frames, predictor))

    def _gate_share_of(self, comparison: Comparison, frames: list[Frame], test: Predictor) -> float:
        comparison.run(frames, test)
        comparison.explain(frames, self._rounded(comparison.reference, comparison.check.precision))
        shares = [0.0]
        for finding in self._gates.judge(comparison.check):
            if finding.observed is None or finding.gate is None:
                shares.append(math.inf if finding.status == "failed" else 0)
            # An expected metric judges the reference, which no choice of layers can change.
            elif finding.observed > 0 and not finding.name.startswith("expected "):
                shares.append(finding.observed / finding.gate if finding.gate else math.inf)
        return max(shares)

    def _frame(self, part: Part, index: int) -> Frame:
        if index not in self._frames:
            with self._job.watcher.watching("data"):
                self._frames[index] = frame_of(part.source[index], f"frame {index}")
        return self._frames[index]

    def _record(self, frame: Frame) -> dict[str, list[Frame]]:
        recorded = self._recorder.record(frame.read())
        return {
            stage: [Frame(frame.name, partial(copied, each)) for each in calls] for stage, calls in recorded.items()
        }

    @torch.no_grad()
    def _up_to_last_graph(self, runners: Mapping[str, Runner], sample: Tensors) -> Tensors:
        pipeline, last = self._pipeline(runners), self._graphs[-1]
        if self._is_glued:  # no graph is the last in every frame
            return naming(pipeline, self._prediction_names)(sample)
        context = pipeline.start(sample)
        for step in pipeline.steps[: self._stages.index(last) + 1]:
            step.run(context)
        return self._outputs_of(last).unpadded({name: context[name] for name in last.outputs}, context)

    def _pipeline(self, runners: Mapping[str, Runner]) -> StagedPipeline:
        return open_pipeline(self._model, self._stages, runners, CPU, self._job.model)

    def _runner(self, graph: GraphStage, choice: Choice) -> Runner:
        if Backend.ONNX in graph.torch_fallback_backends or choice.precision == "bf16":
            return self._torch[graph.name]
        # From one trial to the next, most graphs keep their layers.
        if graph.name in self._latest_runners:
            latest_choice, runner = self._latest_runners[graph.name]
            if latest_choice.layers == choice.layers:
                return runner
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{graph.name}.onnx")
            signature = self._shippers[graph.name].write(choice, path).signature
            runner = OnnxRunner(f"{self._job.model}/{graph.name}", path, signature, CPU)
        self._latest_runners[graph.name] = (choice, runner)
        return runner

    def _outputs_of(self, graph: GraphStage) -> GraphOutputs:
        return GraphOutputs(graph, self._shippers[graph.name].exported.signature)


def _stage_check(graph: GraphStage, precision: str) -> Check:
    return Check(subject=graph.name, role=Role.BACKEND, ref="pytorch", test="a trial", precision=precision)
