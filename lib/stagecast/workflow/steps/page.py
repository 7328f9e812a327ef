"""A model's HTML page and CSV tables."""

from stagecast.atomic import write_text
from stagecast.report.page import render_page
from stagecast.report.tables import VariantResults, model_tables, write_csv
from stagecast.runtime.paths import VariantPaths
from stagecast.workflow.job import Job


def page(job: Job) -> None:
    variants = [
        VariantResults.read(VariantPaths.of(job.model, each, job.target.name)) for each in job.settings["precisions"]
    ]
    tables = model_tables(variants)
    for name, table in tables.items():
        write_csv(table, path := job.paths.folder / f"{name}.csv")
        job.written.append(path)
    write_text(job.paths.page, render_page(job.model, job.plan, variants, tables))
