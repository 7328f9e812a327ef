"""Reports as the few lines that end a run."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tabulate import tabulate

from stagecast.model.project import config_file
from stagecast.verify.measurements import PIPELINE, Role
from stagecast.verify.reports import EVALUATION, JudgedCheck, Report

if TYPE_CHECKING:
    from stagecast.report.tables import VariantResults

# A failure's cause must stay among the last lines. A longer suggestion goes above it, and the page has all causes.
MOST_CAUSES, MOST_CAUSE_LINES, MOST_SUGGESTION_LINES = 2, 3, 5


def summary(reports: Sequence[Report]) -> str:
    """The table, and every cause of a failure: for a bundle, which has no page and no config to change."""
    failures = [f"\n{_causes(report, most=None, most_lines=None)}" for report in reports if report.failures]
    return "\n".join([verdict_table(reports), *failures])


def verdict_table(reports: Sequence[Report]) -> str:
    """With the notes on those that have not failed."""
    rows = []
    for report in reports:
        lead = [report.model, report.precision, report.verdict]
        engines = {stage.name: stage.engine for stage in report.stages if stage.kind == "graph"}
        for subject, engine in [*engines.items(), (PIPELINE, "")]:
            checks = [check for check in report.checks if check.subject == subject]
            shown = [check for check in checks if check.role not in (Role.REPEAT, Role.STAGES)]
            rows.append([*lead, subject, engine, ", ".join(map(_outcome, shown))])
            lead = ["", "", ""]
    headers = ["model", "precision", "verdict", "stage", "engine", "checked (largest difference)"]
    lines = [tabulate(rows, headers, disable_numparse=True)]
    lines += [f"target: {target}" for target in dict.fromkeys(report.target for report in reports)]
    sound = [report for report in reports if not report.failures]
    for title, field in (("not run", "not_checked"), ("fallback", "fallbacks"), ("note", "notes")):
        models: dict[str, set[str]] = {}
        for report in sound:
            for item in getattr(report, field):
                models.setdefault(item, set()).add(report.model)
        for item, concerned in models.items():
            is_general = concerned == {report.model for report in reports}
            lines.append(f"{title}{'' if is_general else ' (' + ', '.join(sorted(concerned)) + ')'}: {item}")
    return "\n".join(lines)


def evaluation_table(variants: Sequence[VariantResults]) -> str:
    rows = [
        [each.report.model, each.report.precision, check.test, check.status, str(check.findings[0])]
        for each in variants
        for check in each.evaluation
        if check.status != "failed"  # that is told with the other failures
    ]
    return tabulate(rows, ["model", "precision", "backend", "status", "evaluation"]) if rows else ""


def timing_table(variants: Sequence[VariantResults]) -> str:
    rows = [
        [
            each.report.model,
            row.precision,
            row.backend,
            row.median_ms,
            row.p99_ms,
            ", ".join(f"{name} {ms:.2f}" for name, ms in row.stages_ms.items()),
        ]
        for each in variants
        for row in each.timings
    ]
    headers = ["model", "precision", "backend", "median ms", "p99 ms", "stages, each alone"]
    return tabulate(rows, headers, floatfmt=".3f") if rows else ""


def explain_failures(reports: Sequence[Report], change_folder: str = "") -> str:
    """The last one comes with advice. `change_folder` goes before a command, where the project lies elsewhere."""
    failed = [report for report in reports if report.failures]
    if not failed:
        return ""
    *others, last = failed
    lines = [_causes(report, 1) for report in others]
    ending = [_causes(last, 1 if last.suggestion else MOST_CAUSES)]
    if last.suggestion:
        config = f"put this in {config_file(last.model)}:\n{last.suggestion}"
        if len(last.suggestion.splitlines()) <= MOST_SUGGESTION_LINES:
            ending.append(f"If the model can bear these differences, {config}")
        else:
            ending.insert(0, f"If the model can bear the differences below, {config}")
    lines += ending
    if command := last.debug_command():
        lines.append(f"To find where it starts: {change_folder}{command}")
    else:
        again = f"evaluate {shlex.quote(last.model)}" if last.failures[0].startswith(EVALUATION) else "run"
        lines.append(f"Once that is mended: {change_folder}stagecast {again}")
    return "\n".join(lines)


def _causes(report: Report, most: int | None, most_lines: int | None = MOST_CAUSE_LINES) -> str:
    source = report.source_of(report.failures[0])
    title = f"{report.model}/{report.precision} FAILED"
    if source:
        title += f", in the code at {source}"
    if most and len(report.failures) > most:
        title += f" ({most} of {len(report.failures)} causes; the report has all)"
    shown = [line for cause in report.failures[:most] for line in cause.splitlines()[:most_lines]]
    return "\n  ".join([title, *shown])


def _outcome(check: JudgedCheck) -> str:
    if check.status != "held":
        return f"{check.test} {'FAILED' if check.status == 'failed' else 'skipped'}"
    largest = max((each.observed or 0 for each in check.findings if each.kind == "absolute"), default=None)
    center = next((each.observed for each in check.findings if each.name == "boxes.center"), None)
    figure = f"boxes {center:.2g}" if center is not None else "held" if largest is None else f"{largest:.2g}"
    metric = f", {check.metric.name} {0 - check.metric.drop:+.2g}" if check.metric else ""
    return f"{check.test} {figure}{metric}"
