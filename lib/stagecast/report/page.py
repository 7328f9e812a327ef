"""Self-contained HTML pages."""

from collections.abc import Mapping, Sequence

import pandas

from stagecast.report.pictures import worst_frames
from stagecast.report.tables import VariantResults
from stagecast.report.templating import render
from stagecast.runtime.records import Plan
from stagecast.verify.measurements import Role

VERDICTS = ("failed", "partial", "passed")  # worst first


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
        pictures={each.report.precision: worst_frames(model, each.paths, plan) for each in variants},
    )
