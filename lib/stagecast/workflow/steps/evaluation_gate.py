"""An evaluation as an exit code."""

from pathlib import Path
from typing import NamedTuple

from stagecast.atomic import write_text
from stagecast.errors import StagecastError
from stagecast.verify.reports import Evaluation
from stagecast.workflow.job import Job
from stagecast.workflow.step import Step


class EvaluationGate(Step):
    is_stored = False

    class Inputs(NamedTuple):
        evaluation: Path

    class Outputs(NamedTuple):
        gate: Path

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        if failures := Evaluation.read(inputs.evaluation).failures():
            raise StagecastError("; ".join(failures))
        write_text(outputs.gate, "held\n")
