"""Measuring a stage's fp32 export against its module, whatever precisions are listed."""

from pathlib import Path
from typing import NamedTuple, Self

from stagecast.model.config import ShapeRange
from stagecast.runtime.records import GraphPlan, GraphRecord
from stagecast.workflow.job import Job
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards


class VerifyExport(Step):
    input_shapes: dict[str, ShapeRange]

    class Inputs(NamedTuple):
        module: Path
        declaration: Path
        frames: Path
        onnx: Path
        record: Path

    class Outputs(NamedTuple):
        checks: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        return cls(input_shapes=model.config.stage(wildcards["stage"]).input_shapes)

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        from stagecast.verify.export_checks import ExportVerifier
        from stagecast.workflow.rebuilding import planned_graph, recorded_inputs

        stage = planned_graph(job, inputs.module, inputs.declaration)
        profile = GraphPlan.read(inputs.declaration).profile(self.input_shapes)
        verifier = ExportVerifier(stage, inputs.onnx, GraphRecord.read(inputs.record).signature, profile)
        job.keep_measurements(verifier.measure(recorded_inputs(inputs.frames)), outputs.checks)
