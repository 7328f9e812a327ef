"""The end of a run: the overview files, and a text with the results and the cause of each failure."""

from collections import defaultdict

from tabulate import tabulate

from stagecast.model.project import SWEEP_MARK, config_file
from stagecast.report.overview import summary_table, write_overview
from stagecast.report.tables import VariantResults
from stagecast.report.terminal import evaluation_table, summary, timing_table
from stagecast.runtime.paths import INDEX_PAGE, ModelPaths
from stagecast.verify.gates import Finding
from stagecast.verify.reports import Report
from stagecast.verify.suggestions import suggest_yaml
from stagecast.workflow.deployment import Deployment
from stagecast.workflow.site import ERROR_MARK


def close(deployment: Deployment) -> str:
    variants, errors = deployment.variants(), job_errors(deployment)
    results = [VariantResults.read(paths) for _, paths in variants if paths.report.exists()]
    reports = [each.report for each in results]
    suggestions = _sweep_suggestions(reports)
    table = summary_table(variants, errors)
    write_overview(table, suggestions)

    parts = [summary(reports)] if reports else []
    parts += filter(None, [evaluation_table(results), timing_table(results)])
    if any(SWEEP_MARK in model for model in deployment.steps):
        shown = table.drop(columns=["target", "cause"], errors="ignore")
        parts.append(tabulate(shown.astype(object).where(shown.notna(), None), "keys", showindex=False, floatfmt=".4g"))
    parts += [f"These gates would hold for every checkpoint of {file}:\n\n{text}" for file, text in suggestions.items()]
    parts += [f"{ERROR_MARK}{message}" for message in errors.values()]
    return "\n" + "\n\n".join([*parts, f"reports: {INDEX_PAGE}"])


def job_errors(deployment: Deployment) -> dict[str, str]:
    """By model, the messages of this run's failed jobs."""
    errors = defaultdict(list)
    for model in deployment.steps:
        for log in sorted(ModelPaths(model).logs.glob("*.log")):
            _, mark, message = log.read_text(encoding="utf-8").rpartition(f"\n{ERROR_MARK}")
            # A failed gate is explained by its report.
            if mark and log.stat().st_mtime >= deployment.started and not log.name.startswith("gate"):
                errors[model].append(f"{message.strip()}\n(traceback in {log})")
    return {model: "\n".join(messages) for model, messages in errors.items()}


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
