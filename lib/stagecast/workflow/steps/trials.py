"""Running a choice of quantized layers on ONNX Runtime, beside the model in PyTorch."""

import math
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch

from stagecast.model.config import AUTO, Factory, Verification
from stagecast.model.samples import LABELS, model_inputs
from stagecast.model.split import Part
from stagecast.model.stages import Backend, GraphStage, graph_stages
from stagecast.runtime.backends.onnx_runtime import OnnxRunner
from stagecast.runtime.backends.pytorch import TorchRunner
from stagecast.runtime.backends.runner import Runner, Tensors
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.paths import frame_files
from stagecast.runtime.pipeline import StagedPipeline
from stagecast.runtime.recorder import Recorder
from stagecast.runtime.records import Choice
from stagecast.verify.comparator import compare_outputs
from stagecast.verify.gates import Gates
from stagecast.verify.measurements import Check, Role
from stagecast.verify.pipeline_checks import add_frame, named, paired_metric
from stagecast.workflow.job import PROJECT, Job
from stagecast.workflow.steps.planned_model import planned_stages
from stagecast.workflow.steps.shipping import GraphShipper

FEW_FRAMES = 4  # for harm; twice as many for a stage's own gates
CPU = torch.device("cpu")
Choices = Mapping[str, Choice]


class Trials:
    def __init__(self, job: Job, shippers: Mapping[str, GraphShipper], verification: Verification) -> None:
        self._job, self._shippers, self._gates = job, shippers, Gates.of(job.plan, verification, AUTO)
        self._model, self._stages = planned_stages(job)
        self._graphs = graph_stages(self._stages)
        self._torch: dict[str, Runner] = {graph.name: TorchRunner(graph, CPU) for graph in self._graphs}
        self._latest: dict[str, tuple[Choice, OnnxRunner]] = {}
        self._recorder = Recorder(self._model, self._stages)
        self._expected: dict[int, Tensors] = {}
        self._stage_inputs: dict[int, dict[str, Tensors]] = {}

    def harm(self, choices: Choices) -> float:
        """How far the last graph's outputs move on average, as a share of their size. Other stages stay exact."""
        runners = self._torch | {
            graph.name: self._runner(graph, choices[graph.name]) for graph in self._graphs if choices[graph.name].layers
        }
        check, last = _empty_check(), self._graphs[-1]
        for expected, actual in zip(self._expected_fields, self._fields(runners), strict=True):
            reference, test = ({name: side[name] for name in last.outputs} for side in (expected, actual))
            check.add(compare_outputs(reference, test, expected, last, self._signature(last)))
        compared = [each for name, each in check.outputs.items() if name not in self._gates.caveats]
        if any(each.fault for each in compared):
            return 1.0
        shares = [each.sum_abs / (each.scale or 1) / max(each.elements, 1) for each in compared if each.is_float]
        return sum(shares or [each.unequal / max(each.elements, 1) for each in compared]) / max(len(shares), 1)

    def strain(self, choices: Choices, frames: Part) -> float:
        """The largest share of any gate that is used: of each stage's outputs, the predictions and the metric."""
        runners = {graph.name: self._runner(graph, choices[graph.name]) for graph in self._graphs}
        by_stages = max(
            self._strain_of(self._stage_check(graph, runners[graph.name], frames)) for graph in self._graphs
        )
        return by_stages if by_stages > 1 else max(by_stages, self._strain_of(self._pipeline_check(runners, frames)))

    def _strain_of(self, check: Check) -> float:
        strains = [0.0]
        for finding in self._gates.judge(check):
            if finding.observed is None:
                strains.append(math.inf if finding.status == "failed" else 0)
            elif finding.observed > 0 and not finding.name.startswith("expected "):
                strains.append(finding.observed / finding.gate if finding.gate else math.inf)
        return max(strains)

    def _stage_check(self, graph: GraphStage, runner: Runner, frames: Part) -> Check:
        check = _empty_check()
        for index in frames.indices[: 2 * FEW_FRAMES]:
            if index not in self._stage_inputs:
                self._stage_inputs[index] = self._recorder.record(model_inputs(frames.source[index]))
            inputs = self._stage_inputs[index][graph.name]
            actual = runner(inputs)
            check.add(compare_outputs(self._torch[graph.name](inputs), actual, inputs, graph, self._signature(graph)))
        return check

    def _pipeline_check(self, runners: Mapping[str, Runner], frames: Part) -> Check:
        function = self._job.settings["verification"]["metric"]
        check, metric = _empty_check(), paired_metric(function and Factory(**function), PROJECT, self._model)
        reference, pipeline, names = self._pipeline(self._torch), self._pipeline(runners), self._job.plan.predictions
        for key, sample in zip(frames.indices, frames, strict=True):
            if key not in self._expected:
                self._expected[key] = named(reference(sample), names)
            actual = named(pipeline(sample), names)
            check.detections += filter(None, [add_frame(check, self._expected[key], actual)])
            if any(each.fault for each in check.outputs.values()):
                return check
            metric.add(self._expected[key], actual, sample.get(LABELS))
        check.metric = metric.result()
        return check

    @cached_property
    def _expected_fields(self) -> list[Tensors]:
        return self._fields(self._torch)

    @torch.no_grad()
    def _fields(self, runners: Mapping[str, Runner]) -> list[Tensors]:
        """Each calibration frame's context, as the last graph leaves it."""
        pipeline, last = self._pipeline(runners), self._graphs[-1]
        wanted, fields = {*last.outputs, *(each.count for each in last.capacities.values())}, []
        for path in frame_files(self._job.paths.recorded("calibrate"))[:FEW_FRAMES]:
            context = pipeline.start(model_inputs(safetensors.torch.load_file(path)))
            for step in pipeline.steps[: self._stages.index(last) + 1]:
                step.run(context)
            fields.append({name: value for name, value in context.items() if name in wanted})
        return fields

    def _pipeline(self, runners: Mapping[str, Runner]) -> StagedPipeline:
        return StagedPipeline(self._model, self._stages, runners, CPU, self._job.model)

    def _runner(self, graph: GraphStage, choice: Choice) -> Runner:
        if Backend.ONNX in graph.torch_fallback_backends or choice.precision == "bf16":
            return self._torch[graph.name]
        if graph.name not in self._latest or self._latest[graph.name][0].layers != choice.layers:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"{graph.name}.onnx")
                signature = self._shippers[graph.name].write(choice, path).signature
                self._latest[graph.name] = choice, OnnxRunner(f"{self._job.model}/{graph.name}", path, signature, CPU)
        return self._latest[graph.name][1]

    def _signature(self, graph: GraphStage) -> Signature:
        return self._shippers[graph.name].exported.signature


def _empty_check() -> Check:
    return Check(subject="a trial", role=Role.BACKEND, ref="pytorch/cpu", test="onnx/cpu")
