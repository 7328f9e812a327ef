"""The end of a run: the overview files, and a text with the results and the cause of each failure."""

import shlex
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from stagecast.model.project import SWEEP_MARK, config_file
from stagecast.report.overview import render_overview, summary_table
from stagecast.report.tables import VariantResults, csv_text
from stagecast.report.terminal import evaluation_table, explain_failures, timing_table, verdict_table
from stagecast.runtime.paths import INDEX_PAGE, RESULTS, SUMMARY, ModelPaths
from stagecast.verify.gates import Finding
from stagecast.verify.reports import Report
from stagecast.verify.suggestions import suggest_yaml
from stagecast.workflow.deployment import Deployment
from stagecast.workflow.job_record import JobRecord
from stagecast.workflow.ledger import Ledger
from stagecast.workflow.paths import Work
from stagecast.workflow.released import unlisted_overview

# A failed gate is explained by its report.
_GATES = ("gate", "evaluation_gate")
# The quickest command that repeats a step, where that is not `run`.
_TO_TRY_AGAIN = {
    "plan": "inspect {model}",
    "write_bundle": "bundle {model}",
    "benchmark_variant": "benchmark {model}",
    "score_frames": "evaluate {model}",
    "measure_metric": "evaluate {model}",
}


@dataclass
class Outcome:
    results: list[VariantResults]  # of the variants whose verdict is current
    failed_jobs: list[JobRecord]  # of this run
    pages: list[str]  # the models whose page is current
    has_new_timings: bool = False

    @property
    def errors(self) -> dict[str, str]:
        """By model, the messages of its failed jobs."""
        messages = defaultdict(list)
        for job in self.failed_jobs:
            messages[job.wildcards["model"]].append(f"{job.error}\n(traceback in {_log_of(job)})")
        return {model: "\n".join(each) for model, each in messages.items()}

    @classmethod
    def of(cls, deployment: Deployment) -> "Outcome":
        outcome = cls(results=[], failed_jobs=[], pages=[])
        for name, model in deployment.models.items():
            currency = deployment.currency(name, afresh=True)
            precisions = model.config.precisions
            current = [each for each in precisions if not currency.causes("verdict", model.wildcards(each))]
            outcome.results += [VariantResults.read(model.variant(each)) for each in current]
            if len(current) == len(precisions) and ModelPaths(name).page.exists():
                outcome.pages.append(name)
            ran = [record for record in currency.records.values() if currency.is_from_this_run(record)]
            outcome.has_new_timings |= any(record.step == "benchmark_variant" for record in ran)
            outcome.failed_jobs += [record for record in ran if record.error and record.step not in _GATES]
        return outcome


def closing_text(deployment: Deployment, outcome: Outcome, project: Path = Path()) -> str:
    """Tables first and failures last. `project` is the project's folder, as seen from where the user stands."""
    results = outcome.results
    reports = [each.report for each in results]
    parts = []
    # Where all have failed, the table would only push the causes off the screen.
    if any(not each.failures for each in reports):
        parts.append(verdict_table(reports))
    parts.append(evaluation_table(results))
    has_failed = outcome.failed_jobs or any(each.failures for each in reports)
    if outcome.has_new_timings or not has_failed:
        parts.append(timing_table(results))
    is_sweep = any(SWEEP_MARK in model for model in deployment.models)
    if is_sweep or (outcome.errors and len(deployment.models) > 1):
        parts.append(_table_of_models(deployment, outcome))
    suggestions = _sweep_suggestions(reports)
    parts += [f"These gates would hold for every checkpoint of {file}:\n\n{text}" for file, text in suggestions.items()]
    change_folder = "" if project == Path() else f"cd {shlex.quote(str(project))} && "
    parts += [explain_failures(reports, change_folder), _explain_errors(outcome.failed_jobs, project, change_folder)]
    return "\n" + "\n\n".join(filter(None, parts)) + f"\nreports: {project / INDEX_PAGE}"


def _table_of_models(deployment: Deployment, outcome: Outcome) -> str:
    table = summary_table(deployment.variants(), outcome.results, outcome.errors)
    table = table.drop(columns=["target", "cause"], errors="ignore")
    table = table.astype(object).where(table.notna(), None)  # tabulate leaves None blank, but prints NaN
    return tabulate(table, "keys", showindex=False, floatfmt=".4g")


def _explain_errors(jobs: list[JobRecord], project: Path, change_folder: str) -> str:
    """A cause that stopped several jobs is given once."""
    if not jobs:
        return ""
    by_cause = {job.cause: job for job in jobs}
    lines = [f"error: {job.error}\n(traceback in {project / _log_of(job)})" for job in by_cause.values()]
    last = list(by_cause.values())[-1]
    command = _TO_TRY_AGAIN.get(last.step, "run").format(model=shlex.quote(last.wildcards["model"]))
    return "\n".join([*lines, f"Once that is mended: {change_folder}stagecast {command}"])


def _log_of(job: JobRecord) -> Path:
    return Work(job.wildcards["model"]).log(job.name)


def write_overview(deployment: Deployment, outcome: Outcome) -> None:
    table = summary_table(deployment.variants(), outcome.results, outcome.errors)
    suggestions = _sweep_suggestions([each.report for each in outcome.results])
    ledger = Ledger(RESULTS)
    if not ledger.knows(INDEX_PAGE):
        ledger = Ledger(RESULTS, unlisted_overview())
    ledger.write_text(INDEX_PAGE, render_overview(table, outcome.pages, suggestions))
    ledger.write_text(SUMMARY, csv_text(table))


def _sweep_suggestions(reports: list[Report]) -> dict[str, str]:
    """One tolerance for all of a sweep's checkpoints, from the largest differences among them."""
    findings: dict[str, dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        if SWEEP_MARK in report.model:
            by_precision = findings[config_file(report.model)]
            by_precision[report.precision] += [finding for check in report.checks for finding in check.findings]
    suggestions = {file: suggest_yaml(by_precision, also_held=True) for file, by_precision in findings.items()}
    return {file: text for file, text in suggestions.items() if text}
