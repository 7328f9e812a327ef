"""The report judges the measurements; the gate only turns its verdict into an exit code."""

import shutil

from stagecast.atomic import copy_file, write_text
from stagecast.errors import StagecastError
from stagecast.model.config import Verification
from stagecast.runtime.records import Manifest
from stagecast.verify.measurements import PIPELINE, Measurements
from stagecast.verify.reports import Report
from stagecast.verify.verdict import judge
from stagecast.workflow.job import Job


def report(job: Job) -> None:
    variant = job.variant
    variant.gate.unlink(missing_ok=True)
    shutil.rmtree(variant.bundle, ignore_errors=True)  # it holds the verdict that is replaced here
    files = {name: variant.stage_checks(name) for name in job.plan.graphs} | {PIPELINE: variant.pipeline_checks}
    measured = {subject: Measurements.read(path) for subject, path in files.items()}
    settings = Verification(**job.settings["verification"])
    judge(job.plan, Manifest.read(variant.manifest), measured, settings).write(variant.report)
    copy_file(variant.report, variant.latest_report)


def gate(job: Job) -> None:
    verdict = Report.read(job.variant.report).verdict
    if verdict == "failed":
        raise StagecastError(f"verification failed. See {job.variant.report}.")
    write_text(job.variant.gate, f"{verdict}\n")
