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
        outcome = cls([], [], [])
        for name, model in deployment.models.items():
            currency = deployment.currency(name, afresh=True)
            current = [
                each for each in model.config.precisions if not currency.causes("verdict", model.wildcards(each))
            ]
            outcome.results += [VariantResults.read(model.variant(each)) for each in current]
            if len(current) == len(model.config.precisions) and ModelPaths(name).page.exists():
                outcome.pages.append(name)
            ran = list(filter(currency.is_from_this_run, currency.records.values()))
            outcome.has_new_timings |= any(each.step == "benchmark_variant" for each in ran)
            outcome.failed_jobs += [each for each in ran if each.error and each.step not in _GATES]
        return outcome


def closing_text(deployment: Deployment, outcome: Outcome, project: Path = Path()) -> str:
    results = outcome.results
    reports = [each.report for each in results]
    # Where all have failed, the table would only push the causes off the screen.
    parts = [verdict_table(reports)] if any(not each.failures for each in reports) else []
    parts.append(evaluation_table(results))
    has_failed = outcome.failed_jobs or any(each.failures for each in reports)
    if outcome.has_new_timings or not has_failed:
        parts.append(timing_table(results))
    if any(SWEEP_MARK in model for model in deployment.models) or (outcome.errors and len(deployment.models) > 1):
        table = summary_table(deployment.variants(), results, outcome.errors)
        shown = table.drop(columns=["target", "cause"], errors="ignore")
        parts.append(tabulate(shown.astype(object).where(shown.notna(), None), "keys", showindex=False, floatfmt=".4g"))
    suggestions = _sweep_suggestions(reports)
    parts += [f"These gates would hold for every checkpoint of {file}:\n\n{text}" for file, text in suggestions.items()]
    change_folder = "" if project == Path() else f"cd {shlex.quote(str(project))} && "
    parts += [explain_failures(reports, change_folder), _explain_errors(outcome.failed_jobs, project, change_folder)]
    return "\n" + "\n\n".join(filter(None, parts)) + f"\nreports: {project / INDEX_PAGE}"


def _explain_errors(jobs: list[JobRecord], project: Path, change_folder: str) -> str:
    """A cause that stopped several jobs is given once."""
    if not jobs:
        return ""
    by_cause = {str(job.error).partition(": ")[2]: job for job in jobs}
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
    for report in (report for report in reports if SWEEP_MARK in report.model):
        findings[config_file(report.model)][report.precision] += [
            each for check in report.checks for each in check.findings
        ]
    return {
        file: text for file, by_precision in findings.items() if (text := suggest_yaml(by_precision, also_held=True))
    }
