"""The differences that a page draws against their gates, the failed and the nearest first."""

from collections.abc import Sequence
from dataclasses import dataclass

from stagecast.verify.gates import Finding
from stagecast.verify.measurements import Role
from stagecast.verify.reports import JudgedCheck, Report

NEAREST = 6  # of the differences that held, so many are shown unfolded


@dataclass(frozen=True)
class Row:
    precision: str
    check: JudgedCheck
    finding: Finding


def ranked_differences(reports: Sequence[Report]) -> tuple[list[Row], list[Row]]:
    """The rows that are shown, and those that are folded."""
    rows = [
        Row(report.precision, check, each) for report in reports for check in report.checks for each in check.findings
    ]
    rows.sort(key=lambda row: -(row.finding.share_of_gate or 0))
    failed = [row for row in rows if row.finding.status == "failed"]
    # These two checks only say whose fault a failure is.
    others = [row for row in rows if row.check.role not in (Role.REPEAT, Role.STAGES)]
    held = [row for row in others if row.finding.status == "held"]
    skipped = [row for row in others if row.finding.status == "skipped"]
    return failed + held[:NEAREST], held[NEAREST:] + skipped
