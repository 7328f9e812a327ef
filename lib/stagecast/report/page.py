"""Self-contained HTML pages."""

from collections.abc import Mapping, Sequence

import pandas

from stagecast.report.differences import ranked_differences
from stagecast.report.excerpts import failed_code
from stagecast.report.graphs import stage_facts
from stagecast.report.tables import VariantResults
from stagecast.report.templating import render
from stagecast.verify.measurements import Measurements
from stagecast.verify.picture import Picture

VERDICTS = ("failed", "partial", "passed")  # worst first


def render_page(
    model: str,
    variants: Sequence[VariantResults],
    measured: Mapping[str, Measurements],
    tables: Mapping[str, pandas.DataFrame],
) -> str:
    """`measured` holds each precision's checks of the whole pipeline."""
    reports = [variant.report for variant in variants]
    shown, folded = ranked_differences(reports)
    return render(
        "model.html",
        model=model,
        verdict=min((report.verdict for report in reports), key=VERDICTS.index),
        reports=reports,
        tables=tables,
        variants=variants,
        stages={variant.report.precision: stage_facts(variant) for variant in variants},
        shown_differences=shown,
        folded_differences=folded,
        excerpts=failed_code(reports),
        can_debug=any(report.debug_command() for report in reports),
        pictures={precision: _worst_frames(each) for precision, each in measured.items()},
    )


def _worst_frames(measured: Measurements) -> list[Picture]:
    """Those on which the last backend that ran differs most from the reference."""
    check = next((each for each in reversed(measured.checks) if each.pictures), None)
    if check is None:
        return []
    sides = f"{check.test} against {check.ref}"
    return [each.model_copy(update={"caption": f"{sides}: {each.caption}"}) for each in check.pictures]
