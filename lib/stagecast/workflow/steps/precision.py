"""A stage's fp32 graph to the graph that ships."""

from pathlib import Path
from typing import NamedTuple, Self

from stagecast.model.config import AUTO
from stagecast.runtime.records import GraphPlan, Search
from stagecast.workflow.job import Job
from stagecast.workflow.settings import PrecisionSettings
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards


class Precision(Step):
    precision: PrecisionSettings

    class Inputs(NamedTuple):
        declaration: Path
        onnx: Path
        record: Path
        frames: list[Path]
        choices: list[Path]  # only for `auto`

    class Outputs(NamedTuple):
        onnx: Path
        record: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        return cls(precision=PrecisionSettings.of(model, wildcards["precision"], wildcards["stage"]))

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        from stagecast.workflow.shipping import GraphShipper

        name = self.precision.name
        shipper = GraphShipper(
            job.model, inputs.onnx, GraphPlan.read(inputs.declaration), inputs.frames, self.precision
        )
        choice = Search.read(inputs.choices[0]).stages[job.stage] if name == AUTO else shipper.forced(name)
        shipper.write(choice, outputs.onnx)
