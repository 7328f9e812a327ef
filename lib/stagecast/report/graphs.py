"""What a page says of each stage: its tensors, its files and its share of the time."""

from dataclasses import dataclass, field
from pathlib import Path

from stagecast.report.tables import VariantResults
from stagecast.runtime.paths import onnx_files
from stagecast.runtime.records import DeployedGraph
from stagecast.verify.reports import StageSummary


@dataclass
class StageFacts:
    summary: StageSummary
    graph: DeployedGraph | None  # None for a stage in PyTorch
    sizes: dict[str, int] = field(default_factory=dict)  # in bytes, by the kind of file
    milliseconds: float | None = None
    share_of_time: float | None = None


def stage_facts(variant: VariantResults) -> list[StageFacts]:
    """The times are those of the last backend that was timed, which is TensorRT where it runs."""
    timing = variant.timings[-1] if variant.timings else None
    stages = []
    for summary in variant.report.stages:
        facts = StageFacts(summary, variant.manifest.graphs.get(summary.name))
        if facts.graph:
            facts.sizes = _sizes(variant, summary.name)
        if timing and summary.name in timing.stages_ms:
            facts.milliseconds = timing.stages_ms[summary.name]
            # Where graphs were found, only they are timed, and the code between them takes the rest of a frame.
            facts.share_of_time = facts.milliseconds / max(sum(timing.stages_ms.values()), timing.median_ms)
        stages.append(facts)
    return stages


def _sizes(variant: VariantResults, stage: str) -> dict[str, int]:
    files: dict[str, list[Path]] = {
        "ONNX": onnx_files(variant.paths.onnx(stage)),
        "engine": [variant.paths.engine(stage)],
    }
    return {kind: sum(path.stat().st_size for path in paths) for kind, paths in files.items() if paths[0].exists()}
