"""A model's results as pandas tables, for the page and for CSV."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas

from stagecast.runtime.paths import VariantPaths
from stagecast.runtime.records import Manifest
from stagecast.runtime.standing import is_about
from stagecast.verify.measurements import Role
from stagecast.verify.reports import EVALUATION, Evaluation, JudgedCheck, Report, Timing, Timings


@dataclass(frozen=True)
class VariantResults:
    paths: VariantPaths
    manifest: Manifest
    report: Report
    evaluation: list[JudgedCheck]
    timings: list[Timing]

    @classmethod
    def read(cls, paths: VariantPaths) -> VariantResults:
        """An evaluation or timings of an earlier variant are left out, and a failed evaluation fails the report."""
        report, manifest = Report.read(paths.report), Manifest.read(paths.manifest)
        evaluation = (
            Evaluation.read(paths.evaluation) if is_about(paths.evaluation, manifest) else Evaluation(checks=[])
        )
        if failures := evaluation.failures():
            report.verdict = "failed"
            report.failures += [f"{EVALUATION}, {text}" for text in failures]
        timings = Timings.read(paths.benchmark).timings if is_about(paths.benchmark, manifest) else []
        return cls(paths, manifest, report, evaluation.checks, timings)

    @property
    def scored(self) -> list[JudgedCheck]:
        """The checks with a metric: those on the whole set, if it was evaluated."""
        return [each for each in self.evaluation or self.report.checks if each.metric and each.role is Role.BACKEND]


def model_tables(variants: Sequence[VariantResults]) -> dict[str, pandas.DataFrame]:
    rows: dict[str, list[dict[str, Any]]] = {
        "differences": [],
        "metrics": [],
        "latency": [],
        "islands": [],
        "layers": [],
        "rewrites": [],
    }
    for variant in variants:
        report, lead = variant.report, {"precision": variant.report.precision}
        for check in report.checks:
            pair = {**lead, "stage": check.subject, "role": str(check.role), "test": check.test, "reference": check.ref}
            rows["differences"] += [
                {**pair, "output": each.name, **each.model_dump(include={"status", "observed", "gate", "detail"})}
                for each in check.findings
            ]
        for check in variant.scored:
            assert check.metric
            rows["metrics"] += [
                {
                    **lead,
                    "backend": check.test,
                    "frames": check.frames,
                    "metric": name,
                    "reference": value,
                    "value": check.metric.test.get(name),
                }
                for name, value in check.metric.reference.items()
            ]
        rows["latency"] += [
            each.model_dump(include={"precision", "backend", "median_ms", "p99_ms"}) for each in variant.timings
        ]
        for stage in report.stages:
            place = {**lead, "stage": stage.name}
            rows["islands"] += [
                {**place, "reason": why, "nodes": ", ".join(nodes)} for why, nodes in stage.islands.items()
            ]
            rows["layers"] += [
                {**place, "layer": each.name, "placed in": each.precision, "ran in": stage.ran_in.get(each.name)}
                | each.model_dump(include={"reason", "multiplications"})
                for each in stage.layers
            ]
            rows["rewrites"] += [{**place, "rewrite": name, "places": count} for name, count in stage.rewrites.items()]
    return {name: pandas.DataFrame(each) for name, each in rows.items() if each}


def csv_text(table: pandas.DataFrame) -> str:
    # With the byte order mark, Excel reads it as UTF-8.
    return "\ufeff" + str(table.map(_as_text).to_csv(index=False))


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a name such as `=A1` as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
