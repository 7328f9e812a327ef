"""One table over all selected models, failed ones included: results/index.html and results/summary.csv."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pandas

from stagecast.report.tables import VariantResults
from stagecast.report.templating import render
from stagecast.runtime.paths import VariantPaths
from stagecast.verify.measurements import Role


def summary_table(
    variants: Sequence[tuple[str, VariantPaths]], results: Sequence[VariantResults], errors: Mapping[str, str]
) -> pandas.DataFrame:
    """`results` are those of the variants that are current, and `errors` holds, by model, what stopped a job."""
    current = {each.paths: each for each in results}
    rows = []
    for model, paths in variants:
        row: dict[str, Any] = {"model": model, "precision": paths.folder.name, "target": paths.target}
        if paths in current:
            row |= _figures(current[paths])
        else:
            row |= {"verdict": "failed" if model in errors else "not run", "cause": errors.get(model)}
        rows.append(row)
    table = pandas.DataFrame(rows).dropna(axis="columns", how="all")
    wide_last = sorted(table.columns, key=lambda name: name in ("target", "cause"))
    return table[wide_last]


def render_overview(table: pandas.DataFrame, pages: Collection[str], suggestions: Mapping[str, str]) -> str:
    """`pages` are the models whose page is current."""
    return render("index.html", summary=table, pages=pages, suggestions=suggestions)


def _figures(variant: VariantResults) -> dict[str, Any]:
    report = variant.report
    findings = [each for check in report.checks if check.role is Role.BACKEND for each in check.findings]
    figures: dict[str, Any] = {
        "verdict": report.verdict,
        "largest difference": _largest(each.observed for each in findings if each.kind == "absolute"),
        "centre shift": _largest(each.observed for each in findings if each.name == "boxes.center"),
        "cause": next(iter(report.failures), None),
    }
    for check in variant.scored:
        assert check.metric
        figures |= {
            f"{check.metric.name} {check.ref}": check.metric.reference.get(check.metric.name),
            f"{check.metric.name} {check.test}": check.metric.test.get(check.metric.name),
        }
    return figures | {f"ms {each.backend}": each.median_ms for each in variant.timings}


def _largest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
