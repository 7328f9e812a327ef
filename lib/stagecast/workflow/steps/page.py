"""A model's HTML page and CSV tables."""

from pathlib import Path
from typing import NamedTuple, Self

from stagecast.hashing import file_hash
from stagecast.runtime.paths import VariantPaths
from stagecast.verify.measurements import Measurements
from stagecast.workflow.job import Job
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards


class Page(Step):
    is_stored = False

    target: str
    precisions: list[str]
    # The page shows these if they exist, but does not cause them to be made.
    timings_and_metrics: list[str]

    class Inputs(NamedTuple):
        reports: list[Path]  # this and the next: one for each precision
        pipeline_checks: list[Path]

    class Outputs(NamedTuple):
        page: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        variants = [model.variant(precision) for precision in model.config.precisions]
        optional = [file_hash(path) for each in variants for path in (each.benchmark, each.evaluation)]
        return cls(target=model.target.name, precisions=list(model.config.precisions), timings_and_metrics=optional)

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        from stagecast.report.page import render_page
        from stagecast.report.tables import VariantResults, csv_text, model_tables

        variants = [VariantResults.read(VariantPaths.of(job.model, each, self.target)) for each in self.precisions]
        measured = dict(zip(self.precisions, map(Measurements.read, inputs.pipeline_checks), strict=True))
        tables = model_tables(variants)
        folder = outputs.page.parent
        ledger = job.ledger(folder)
        for name, table in tables.items():
            ledger.write_text(folder / f"{name}.csv", csv_text(table))
        ledger.write_text(outputs.page, render_page(job.model, variants, measured, tables))
        ledger.remove_leftovers(list(folder.glob("*.csv")))
