"""Reports as the few lines that end a run."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tabulate import tabulate

from stagecast.model.project import config_file
from stagecast.verify.measurements import PIPELINE, Role
from stagecast.verify.reports import JudgedCheck, Report

if TYPE_CHECKING:
    from stagecast.report.tables import VariantResults


def summary(reports: Sequence[Report]) -> str:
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
    lines = [tabulate(rows, headers, disable_numparse=True), ""]
    lines += [f"target: {target}" for target in dict.fromkeys(report.target for report in reports)]
    for title, field in (("not run", "not_checked"), ("fallback", "fallbacks"), ("note", "notes")):
        models: dict[str, set[str]] = {}
        for report in reports:
            for item in getattr(report, field):
                models.setdefault(item, set()).add(report.model)
        for item, concerned in models.items():
            is_general = concerned == {report.model for report in reports}
            lines.append(f"{title}{'' if is_general else ' (' + ', '.join(sorted(concerned)) + ')'}: {item}")
    return "\n".join([*lines, *(f"\n{explain_failure(report)}" for report in reports if report.failures)])


def evaluation_table(variants: Sequence[VariantResults]) -> str:
    rows = [
        [each.report.model, each.report.precision, check.test, check.status, str(check.findings[0])]
        for each in variants
        for check in each.evaluation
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


def explain_failure(report: Report) -> str:
    lines = [
        f"{report.model}/{report.precision} FAILED",
        *(textwrap.indent(text, "  ") for text in report.failures),
    ]
    if report.suggestion:
        lines += [
            f"If the model can bear these differences, put this in {config_file(report.model)}:",
            "",
            report.suggestion,
        ]
    if any(check.status == "failed" and not check.error for check in report.checks):
        lines.append(f"To find where it starts: stagecast debug {report.model} {report.precision}")
    return "\n".join(lines)


def _outcome(check: JudgedCheck) -> str:
    if check.status != "held":
        return f"{check.test} {'FAILED' if check.status == 'failed' else 'skipped'}"
    largest = max((each.observed or 0 for each in check.findings if each.kind == "absolute"), default=None)
    center = next((each.observed for each in check.findings if each.name == "boxes.center"), None)
    figure = f"boxes {center:.2g}" if center is not None else "held" if largest is None else f"{largest:.2g}"
    metric = f", {check.metric.name} {0 - check.metric.drop:+.2g}" if check.metric else ""
    return f"{check.test} {figure}{metric}"
