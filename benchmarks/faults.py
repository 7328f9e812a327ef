"""What verification catches: the planted faults, beside one loose gate, and its false alarms on honest fp16."""

import argparse
import contextlib
import tempfile
from pathlib import Path

from tabulate import tabulate

from stagecast.verify.measurements import PIPELINE, Role
from stagecast.verify.reports import Report
from tests.support import Project
from tests.verify.mutations import DENSE, MUTATIONS, deploy_demos, report_with

LOOSE_GATE = 10.0  # autoware-ml's for CenterPoint in fp16, on the last graph's raw outputs


def caught_by(report: Report) -> list[bool]:
    checks = [check for check in report.checks if check.role is Role.BACKEND]
    raw = [each for check in checks if check.subject == DENSE for each in check.findings]
    is_whole = [check.status == "failed" for check in checks if check.subject == PIPELINE]
    breaks_loose_gate = any(
        each.status == "failed" and (each.observed is None or each.observed > LOOSE_GATE) for each in raw
    )
    return [report.verdict == "failed", any(is_whole), breaks_loose_gate]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        project = Project(Path(folder))
        deploy_demos(project, frames=4)
        rows = [[name, *caught_by(report_with(project, mutation))] for name, mutation in MUTATIONS.items()]
        totals = [sum(column) for column in list(zip(*rows, strict=True))[1:]]
        headers = ["fault", "shipped config", "boxes and metric alone", f"one gate of {LOOSE_GATE:g}"]
        print(tabulate([*rows, [f"caught, of {len(rows)}", *totals]], headers), flush=True)
        alarms = 0
        for seed in range(100, 100 + options.seeds):
            for report in deploy_demos(project, seed):
                alarms += report.verdict == "failed"
                print(seed, report.model, report.verdict, *report.failures, flush=True)
    print(f"false alarms: {alarms} in {options.seeds} seeds of both demos")


if __name__ == "__main__":
    main()
