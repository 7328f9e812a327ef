"""Judging the metric over the whole set. A failure here fails the variant for `load` and `bundle`."""

from pathlib import Path
from typing import NamedTuple, Self

from stagecast.model.config import Verification
from stagecast.runtime.records import Manifest
from stagecast.verify.gates import Gates
from stagecast.verify.measurements import Measurements
from stagecast.verify.reports import Evaluation
from stagecast.verify.verdict import judge_check
from stagecast.workflow.job import Job
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards


class JudgeEvaluation(Step):
    is_stored = False

    verification: Verification

    class Inputs(NamedTuple):
        manifest: Path
        checks: Path

    class Outputs(NamedTuple):
        evaluation: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        return cls(verification=model.config.verification)

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        gates = Gates(self.verification, job.wildcards["precision"], is_whole_set=True)
        checks = [judge_check(check, gates) for check in Measurements.read(inputs.checks).checks]
        evaluation = Evaluation(checks=checks, covers=Manifest.read(inputs.manifest).identity())
        job.ledger(outputs.evaluation.parents[1]).write_text(outputs.evaluation, evaluation.as_text())
