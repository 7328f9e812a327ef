"""What a run prints last: its results, and the cause of each failure, with no log to hunt for."""

from tabulate import tabulate

from stagecast.artifacts.atomic import read_json
from stagecast.artifacts.paths import ModelPaths
from stagecast.planning.site import ERROR_MARK
from stagecast.planning.workflow import Deployment
from stagecast.report.schema import Report
from stagecast.report.terminal import summary


def closing_text(deployment: Deployment) -> str:
    variants = deployment.variants()
    reports = [Report.read(variant.report) for _, variant in variants if variant.report.exists()]
    parts = [summary(reports)] if reports else []

    timings = [
        [
            model,
            row["precision"],
            row["backend"],
            row["median_ms"],
            row["p99_ms"],
            _stage_times(row["stages_ms"]),
        ]
        for model, variant in variants
        if variant.benchmark.exists()
        for row in read_json(variant.benchmark)["timings"]
    ]
    if timings:
        parts.append(
            tabulate(
                timings,
                ["model", "precision", "backend", "median ms", "p99 ms", "stages, each alone"],
                floatfmt=".3f",
            )
        )

    for model in deployment.steps:
        for log in sorted(ModelPaths(model).log("any").parent.glob("*.log")):
            _, mark, message = log.read_text(encoding="utf-8").rpartition(f"\n{ERROR_MARK}")
            # A failed gate is explained by its report, above.
            if mark and log.stat().st_mtime >= deployment.started and not log.name.startswith("gate"):
                parts.append(f"{ERROR_MARK}{message.strip()}\n(traceback in {log})")
    return "\n" + "\n\n".join(parts)


def _stage_times(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {milliseconds:.2f}" for name, milliseconds in times.items())
