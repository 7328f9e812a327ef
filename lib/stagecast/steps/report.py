"""The report judges the measurements; the gate only turns its verdict into an exit code."""

import shutil

from stagecast.artifacts.atomic import copy_file, write_text
from stagecast.config.schema import Verification
from stagecast.errors import StagecastError
from stagecast.records import Manifest
from stagecast.report.schema import Report
from stagecast.report.verdict import judge
from stagecast.steps.job import Job
from stagecast.verify.measurements import PIPELINE, Measurements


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
