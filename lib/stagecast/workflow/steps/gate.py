"""A verdict as an exit code. It is a step of its own, so that a failed variant still gets its report and page."""

from pathlib import Path
from typing import NamedTuple

from stagecast.atomic import write_text
from stagecast.errors import StagecastError
from stagecast.verify.reports import Report
from stagecast.workflow.job import Job
from stagecast.workflow.step import Step


class Gate(Step):
    is_stored = False

    class Inputs(NamedTuple):
        report: Path

    class Outputs(NamedTuple):
        gate: Path

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        verdict = Report.read(inputs.report).verdict
        if verdict == "failed":
            raise StagecastError(f"verification failed. See {inputs.report}.")
        write_text(outputs.gate, f"{verdict}\n")
