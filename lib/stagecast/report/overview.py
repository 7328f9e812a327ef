"""One table over all selected models, failed ones included: results/index.html and results/summary.csv."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas

from stagecast.atomic import write_text
from stagecast.report.tables import VariantResults, write_csv
from stagecast.report.templating import render
from stagecast.runtime.paths import INDEX_PAGE, SUMMARY, ModelPaths, VariantPaths
from stagecast.verify.measurements import Role


def summary_table(variants: Sequence[tuple[str, VariantPaths]], errors: Mapping[str, str]) -> pandas.DataFrame:
    """`errors` holds, by model, what stopped a job."""
    rows = []
    for model, paths in variants:
        row: dict[str, Any] = {"model": model, "precision": paths.folder.name, "target": paths.target}
        if paths.report.exists():
            row |= _figures(VariantResults.read(paths))
        else:
            row |= {"verdict": "failed" if model in errors else "not run", "cause": errors.get(model)}
        rows.append(row)
    table = pandas.DataFrame(rows).dropna(axis="columns", how="all")
    return table[sorted(table.columns, key=lambda name: name in ("target", "cause"))]


def write_overview(table: pandas.DataFrame, suggestions: Mapping[str, str]) -> None:
    pages = {model for model in table["model"] if ModelPaths(model).page.exists()}
    write_csv(table, SUMMARY)
    write_text(INDEX_PAGE, render("index.html", summary=table, pages=pages, suggestions=suggestions))


def _figures(variant: VariantResults) -> dict[str, Any]:
    report = variant.report
    findings = [each for check in report.checks if check.role is Role.BACKEND for each in check.findings]

    def largest(is_wanted: Any) -> float | None:
        return max((each.observed for each in findings if each.observed is not None and is_wanted(each)), default=None)

    figures = {
        "verdict": report.verdict,
        "largest difference": largest(lambda each: each.kind == "absolute"),
        "centre shift m": largest(lambda each: each.name == "boxes.center"),
        "cause": next(iter(report.failures), None),
    }
    for check in variant.scored:
        assert check.metric
        figures |= {
            f"{check.metric.name} {check.ref}": check.metric.reference.get(check.metric.name),
            f"{check.metric.name} {check.test}": check.metric.test.get(check.metric.name),
        }
    return figures | {f"ms {each.backend}": each.median_ms for each in variant.timings}
