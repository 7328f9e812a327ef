"""A graph in its variant's folder, for a run that wants no engine."""

from pathlib import Path
from typing import NamedTuple

from stagecast.runtime.records import GraphRecord
from stagecast.workflow.job import Job
from stagecast.workflow.step import Step


class PublishGraph(Step):
    is_stored = False

    class Inputs(NamedTuple):
        onnx: Path
        record: Path

    class Outputs(NamedTuple):
        onnx: Path

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        ledger = job.ledger(outputs.onnx.parent)
        for name in GraphRecord.read(inputs.record).files:
            ledger.link(inputs.onnx.with_name(name), outputs.onnx.with_name(name))
