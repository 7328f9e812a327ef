"""A model's results as pandas tables, for the page and for CSV."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas

from stagecast.runtime.current_verdict import is_about
from stagecast.runtime.paths import VariantPaths
from stagecast.runtime.records import Manifest
from stagecast.verify.measurements import Role
from stagecast.verify.reports import EVALUATION, Evaluation, JudgedCheck, Report, Timing, Timings

Rows = Iterator[dict[str, Any]]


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
        report = Report.read(paths.report)
        manifest = Manifest.read(paths.manifest)
        evaluation = Evaluation(checks=[])
        if is_about(paths.evaluation, manifest):
            evaluation = Evaluation.read(paths.evaluation)
        if failures := evaluation.failures():
            report.verdict = "failed"
            report.failures += [f"{EVALUATION}, {text}" for text in failures]
        timings = Timings.read(paths.benchmark).timings if is_about(paths.benchmark, manifest) else []
        return cls(paths, manifest, report, evaluation.checks, timings)

    @property
    def scored(self) -> list[JudgedCheck]:
        """The checks with a metric: those on the whole set, if it was evaluated."""
        checks = self.evaluation or self.report.checks
        return [each for each in checks if each.metric and each.role is Role.BACKEND]


def model_tables(variants: Sequence[VariantResults]) -> dict[str, pandas.DataFrame]:
    """By name, the tables that have any rows."""
    makers = {
        "differences": _differences,
        "metrics": _metrics,
        "latency": _latency,
        "islands": _islands,
        "layers": _layers,
        "rewrites": _rewrites,
    }
    tables = {}
    for name, rows_of in makers.items():
        rows = [row for variant in variants for row in rows_of(variant)]
        if rows:
            tables[name] = pandas.DataFrame(rows)
    return tables


def _differences(variant: VariantResults) -> Rows:
    for check in variant.report.checks:
        for finding in check.findings:
            yield {
                "precision": variant.report.precision,
                "stage": check.subject,
                "role": str(check.role),
                "test": check.test,
                "reference": check.ref,
                "output": finding.name,
                **finding.model_dump(include={"status", "observed", "gate", "detail"}),
            }


def _metrics(variant: VariantResults) -> Rows:
    for check in variant.scored:
        assert check.metric
        for name, reference in check.metric.reference.items():
            yield {
                "precision": variant.report.precision,
                "backend": check.test,
                "frames": check.frames,
                "metric": name,
                "reference": reference,
                "value": check.metric.test.get(name),
            }


def _latency(variant: VariantResults) -> Rows:
    """A timing's own precision is the one that it ran in, which for PyTorch is fp32 in every variant."""
    for timing in variant.timings:
        figures = timing.model_dump(include={"precision", "backend", "median_ms", "p99_ms"})
        yield figures | {"variant": variant.report.precision}


def _islands(variant: VariantResults) -> Rows:
    precision = variant.report.precision
    for stage in variant.report.stages:
        for reason, nodes in stage.islands.items():
            yield {"precision": precision, "stage": stage.name, "reason": reason, "nodes": ", ".join(nodes)}


def _layers(variant: VariantResults) -> Rows:
    for stage in variant.report.stages:
        for layer in stage.layers:
            yield {
                "precision": variant.report.precision,
                "stage": stage.name,
                "layer": layer.name,
                "placed in": layer.precision,
                "ran in": stage.ran_in.get(layer.name),
                **layer.model_dump(include={"reason", "multiplications"}),
            }


def _rewrites(variant: VariantResults) -> Rows:
    for stage in variant.report.stages:
        for name, count in stage.rewrites.items():
            yield {"precision": variant.report.precision, "stage": stage.name, "rewrite": name, "places": count}


def csv_text(table: pandas.DataFrame) -> str:
    # With the byte order mark, Excel reads it as UTF-8.
    return "\ufeff" + str(table.map(_as_text).to_csv(index=False))


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a name such as `=A1` as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
