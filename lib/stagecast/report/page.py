"""Self-contained HTML pages. Jinja escapes every name that comes from a user."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import pandas

from stagecast.records import Plan
from stagecast.report.pictures import worst_frames
from stagecast.report.tables import VariantResults
from stagecast.verify.measurements import Role

VERDICTS = ("failed", "partial", "passed")  # worst first


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stagecast.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"cell": _cell, "pretty": lambda value: json.dumps(value, indent=1, ensure_ascii=False)}
    return environment.get_template(template).render(**values)


def render_page(
    model: str, plan: Plan, variants: Sequence[VariantResults], tables: Mapping[str, pandas.DataFrame]
) -> str:
    reports = [variant.report for variant in variants]
    differences = tables.get("differences", pandas.DataFrame(columns=["role", "status"]))
    is_shown = ~differences["role"].isin([Role.REPEAT, Role.STAGES]) | (differences["status"] == "failed")
    return render(
        "model.html",
        model=model,
        verdict=min((report.verdict for report in reports), key=VERDICTS.index),
        reports=reports,
        tables=tables,
        differences=differences[is_shown].drop(columns="role"),
        pictures={each.report.precision: worst_frames(model, each.paths, plan.box_selection) for each in variants},
    )


def _cell(value: Any) -> str:
    return "" if pandas.isna(value) else f"{value:.4g}" if isinstance(value, float) else str(value)
