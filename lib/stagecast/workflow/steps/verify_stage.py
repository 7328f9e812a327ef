"""Measuring a shipped graph, and its engine, against its module."""

from pathlib import Path
from typing import NamedTuple, Self

from stagecast.model.config import Scenario
from stagecast.runtime.records import GraphPlan
from stagecast.workflow.job import Job
from stagecast.workflow.manifest import deployed_graph
from stagecast.workflow.paths import Work
from stagecast.workflow.settings import EngineSettings, PrecisionSettings, TrialSettings
from stagecast.workflow.step import ConfiguredModel, Machine, Step, Wildcards


class VerifyStage(Step):
    machine: Machine
    scenarios: list[Scenario] | None
    accelerated: bool | None  # None where tuning decides
    in_fp16: TrialSettings | None  # an engine that config forces to 8 bits is timed beside this one

    class Inputs(NamedTuple):
        module: Path
        declaration: Path
        frames: Path
        graph: Path
        build: Path
        export: Path  # this and the next are for the engine in fp16
        calibration: Path

    class Outputs(NamedTuple):
        checks: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        config, stage = model.config, wildcards["stage"]
        in_fp16 = None
        if config.stage_precision(stage, wildcards["precision"]) in ("int8", "fp8") and not model.target.is_portable:
            half = PrecisionSettings(
                name="fp16", rewrites=config.onnx.rewrites, keep_fp32=config.stage(stage).keep_fp32
            )
            in_fp16 = TrialSettings(precision=half, engine=EngineSettings.of(model, stage))
        scenarios = config.verification.scenarios
        accelerated = config.stage(stage).accelerated
        if not model.is_tuned:
            accelerated = bool(accelerated)
        return cls(machine=model.machine, scenarios=scenarios, accelerated=accelerated, in_fp16=in_fp16)

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        machine = self.machine
        with job.gpu(machine.target, alone=bool(self.in_fp16)):
            from stagecast.runtime.runners import RunnerFactory
            from stagecast.verify.stage_checks import StageVerifier
            from stagecast.workflow.rebuilding import planned_graph, recorded_inputs

            paths = Work(job.model).variant(job.wildcards["precision"], job.wildcards["target"])
            factory = RunnerFactory(job.model, paths, machine.target, machine.plugin_libraries, machine.cuda_graphs)
            deployed = deployed_graph(inputs.graph, inputs.build, bool(self.accelerated))
            stage = planned_graph(job, inputs.module, inputs.declaration)
            # Tuning may still choose the accelerated module, so it is measured too.
            if self.accelerated is None and stage.accelerated is not None:
                deployed.accelerated = deployed.may_be_accelerated
            verifier = StageVerifier(stage, deployed, factory, recorded_inputs(inputs.frames))
            measured = verifier.measure(self.scenarios)
            if self.in_fp16 and deployed.graph.signature.is_quantized and verifier.engine:
                from stagecast.workflow.engine_speed import beside_fp16
                from stagecast.workflow.shipping import GraphShipper

                declaration = GraphPlan.read(inputs.declaration)
                half = self.in_fp16
                shipper = GraphShipper(job.model, inputs.export, declaration, [inputs.calibration], half.precision)
                measured.notes.append(beside_fp16(shipper, half.engine, verifier.engine, deployed.graph.precision))
        job.keep_measurements(measured, outputs.checks)
