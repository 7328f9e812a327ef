"""The end of a run: the overview files, and a text with the results and the cause of each failure."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from stagecast.model.project import SWEEP_MARK, config_file
from stagecast.report.overview import render_overview, summary_table
from stagecast.report.tables import VariantResults, csv_text
from stagecast.report.terminal import evaluation_table, summary, timing_table
from stagecast.runtime.paths import INDEX_PAGE, RESULTS, SUMMARY, ModelPaths
from stagecast.verify.gates import Finding
from stagecast.verify.reports import Report
from stagecast.verify.suggestions import suggest_yaml
from stagecast.workflow.deployment import Deployment
from stagecast.workflow.ledger import Ledger
from stagecast.workflow.paths import Work
from stagecast.workflow.released import unlisted_overview

# A failed gate is explained by its report.
_GATES = ("gate", "evaluation_gate")


@dataclass
class Outcome:
    results: list[VariantResults]  # of the variants whose verdict is current
    errors: dict[str, str]  # by model, the messages of this run's failed jobs
    pages: list[str]  # the models whose page is current

    @classmethod
    def of(cls, deployment: Deployment) -> "Outcome":
        outcome = cls([], {}, [])
        for name, model in deployment.models.items():
            currency = deployment.currency(name, afresh=True)
            current = [
                each for each in model.config.precisions if not currency.causes("verdict", model.wildcards(each))
            ]
            outcome.results += [VariantResults.read(model.variant(each)) for each in current]
            if len(current) == len(model.config.precisions) and ModelPaths(name).page.exists():
                outcome.pages.append(name)
            ran = filter(currency.is_from_this_run, currency.records.values())
            if failed := [each for each in ran if each.error and each.step not in _GATES]:
                outcome.errors[name] = "\n".join(
                    f"{each.error}\n(traceback in {Work(name).log(each.name)})" for each in failed
                )
        return outcome


def closing_text(deployment: Deployment, outcome: Outcome, project: Path = Path()) -> str:
    results = outcome.results
    reports = [each.report for each in results]
    parts = [summary(reports)] if reports else []
    parts += filter(None, [evaluation_table(results), timing_table(results)])
    if any(SWEEP_MARK in model for model in deployment.models) or (outcome.errors and len(deployment.models) > 1):
        table = summary_table(deployment.variants(), results, outcome.errors)
        shown = table.drop(columns=["target", "cause"], errors="ignore")
        parts.append(tabulate(shown.astype(object).where(shown.notna(), None), "keys", showindex=False, floatfmt=".4g"))
    suggestions = _sweep_suggestions(reports)
    parts += [f"These gates would hold for every checkpoint of {file}:\n\n{text}" for file, text in suggestions.items()]
    parts += [f"error: {message}" for message in outcome.errors.values()]
    return "\n" + "\n\n".join([*parts, f"reports: {project / INDEX_PAGE}"])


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
