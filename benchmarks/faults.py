"""What verification catches: the planted faults, beside one loose gate, and its false alarms on honest fp16."""

import argparse
import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tabulate import tabulate

from stagecast.verify.measurements import PIPELINE, Role
from stagecast.verify.reports import Report
from tests.pretrained import DATA, use_pretrained
from tests.support import Project
from tests.verify.general_faults import FAULTS, PTV3, UNITS, compared_in, stage_judge
from tests.verify.mutations import DENSE, MUTATIONS, Mutation, deploy_demos, report_with

LOOSE_GATE = 10.0  # autoware-ml's for CenterPoint in fp16, on the last graph's raw outputs


def caught_by(report: Report) -> list[bool]:
    checks = [check for check in report.checks if check.role is Role.BACKEND]
    raw = [each for check in checks if check.subject == DENSE for each in check.findings]
    is_whole = [check.status == "failed" for check in checks if check.subject == PIPELINE]
    breaks_loose_gate = any(
        each.status == "failed" and (each.observed is None or each.observed > LOOSE_GATE) for each in raw
    )
    return [report.verdict == "failed", any(is_whole), breaks_loose_gate]


def survey_demos(project: Project) -> None:
    deploy_demos(project, frames=4)
    rows = [[name, *caught_by(report_with(project, mutation))] for name, mutation in MUTATIONS.items()]
    totals = [sum(column) for column in list(zip(*rows, strict=True))[1:]]
    headers = ["fault", "shipped config", "boxes and metric alone", f"one gate of {LOOSE_GATE:g}"]
    print(tabulate([*rows, [f"caught, of {len(rows)}", *totals]], headers), flush=True)


def survey_units(project: Project) -> None:
    """The demos' graphs, whose outputs their glue needs as they are, are rescaled where they are compared."""
    deploy_demos(project, frames=2)
    project.use_shipped(PTV3, precisions=["fp16"]).deploy(PTV3)
    faults = defaultdict(dict, {(PTV3, "encoder"): {each.__name__: each for each in FAULTS[PTV3]}})
    for name, mutation in MUTATIONS.items():
        if mutation.change:
            faults[mutation.model, mutation.stage][name] = mutation.change
    for (model, stage), changes in faults.items():
        with stage_judge(model, stage) as holds:
            for label, unit in ({"as it is": (1, 0)} | UNITS).items():
                with compared_in(*unit):
                    passing = [name for name, change in changes.items() if holds(change)]
                    missed = [name for name in passing if _passes_whole(project, model, stage, changes[name])]
                    _print_row(f"{model}/{stage}, {label}", "holds" if holds() else "FAILS", len(changes), missed)


def survey_pretrained(project: Project, name: str) -> None:
    for label, unit in ({"as it is": None} | UNITS).items():
        report = use_pretrained(project, name, unit, tensorrt={"gpu": "portable"}).deploy(name)
        with stage_judge(name, "model") as holds:
            passing = [fault for fault in FAULTS[name] if holds(fault)]
        missed = [fault.__name__ for fault in passing if _passes_whole(project, name, "model", fault)]
        _print_row(f"{name}, {label}", " ".join([report.verdict, *report.failures]), len(FAULTS[name]), missed)


def _passes_whole(project: Project, model: str, stage: str, change: Callable[..., None]) -> bool:
    """A fault that its stage's checks let through still meets the gates on the predictions."""
    report = report_with(project, Mutation(model, stage, change))
    project.deploy(model)
    return report.verdict != "failed"


def _print_row(subject: str, honest: str, planted: int, missed: list[str]) -> None:
    print(f"{subject}: {honest}; {planted - len(missed)} of {planted} faults caught", *missed, sep="; ", flush=True)


def count_false_alarms(project: Project, seeds: int) -> None:
    alarms = 0
    for seed in range(100, 100 + seeds):
        for report in deploy_demos(project, seed):
            alarms += report.verdict == "failed"
            print(seed, report.model, report.verdict, *report.failures, flush=True)
    print(f"false alarms: {alarms} in {seeds} seeds of both demos")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    cases = {"demos": survey_demos, "units": survey_units}
    cases |= {name: partial(survey_pretrained, name=name) for name in DATA}
    cases["alarms"] = lambda project: count_false_alarms(project, options.seeds)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for case in options.cases:
            cases[case](Project(Path(folder)))


if __name__ == "__main__":
    main()
