"""`stagecast debug` for a pipeline that fails as a whole: which of its graphs need fp32."""

import math
from functools import cache

import torch

from stagecast.cli.debug_advice import stage_settings
from stagecast.graph.precision.probe import HALF_TYPES
from stagecast.hashing import file_hash
from stagecast.runtime.loading import PipelineCache
from stagecast.runtime.records import GraphRecord, Manifest, Plan
from stagecast.verify.gates import SUGGESTED_MARGIN, Finding, Gates
from stagecast.verify.measurements import PIPELINE, Role
from stagecast.verify.pipeline_checks import PipelineVerifier
from stagecast.verify.reports import Report
from stagecast.verify.sensitivity import fewest_to_keep
from stagecast.verify.task import build_task
from stagecast.workflow.paths import PROJECT, Work, graph_record
from stagecast.workflow.planned import PlannedModel
from stagecast.workflow.rebuilding import recorded_samples
from stagecast.workflow.step import ConfiguredModel


def graphs_for_fp32(model: ConfiguredModel, plan: Plan, precision: str) -> str | None:
    """Advice that was tried, with those graphs' modules in place of their engines or of the range probe.

    None unless the deployed variant has several half-precision graphs, is current, and failed as a whole.
    """
    paths = model.variant(precision)
    if not paths.report.exists():
        return None
    manifest = Manifest.read(paths.manifest)
    in_half = [name for name, each in manifest.graphs.items() if each.graph.precision in HALF_TYPES]
    if len(in_half) < 2 or not _is_current(manifest, model.name) or not _failed_as_a_whole(Report.read(paths.report)):
        return None

    work = Work(model.name)
    planned = PlannedModel.read(work.whole_model)
    pipelines = PipelineCache(paths, manifest)
    task = build_task(planned.task, pipelines.model(torch.device("cpu")), PROJECT)
    verifier = PipelineVerifier(pipelines, recorded_samples(work.frames("verify")), planned.predictions, task)
    gates = Gates.of(plan, model.config.verification, precision)

    @cache
    def share_of_gate(*in_fp32: str) -> float:
        check = verifier.check_mixed(in_fp32)
        return math.inf if check.error else max(map(_share_of_gate, gates.judge(check)), default=0)

    limit = 1 / SUGGESTED_MARGIN
    found = fewest_to_keep(in_half, lambda kept: share_of_gate(*kept), limit)
    if found is None:
        return f"{PIPELINE}: it fails, or nearly does, with every graph in fp32 too."
    kept, share = found
    settings = stage_settings(model.name, dict.fromkeys(kept, "precision: fp32"))
    return f"{PIPELINE}: with these graphs in fp32, its worst figure is {share:.0%} of its gate. Put this in {settings}"


def _is_current(manifest: Manifest, model: str) -> bool:
    """Not by `Currency`, for which a model that reads through native code is never current."""
    work = Work(model)
    if manifest.planned != file_hash(work.whole_model):
        return False
    variant = work.variant(manifest.precision)
    return all(
        each.graph.files == GraphRecord.read(graph_record(variant.onnx(name))).files
        for name, each in manifest.graphs.items()
    )


def _failed_as_a_whole(report: Report) -> bool:
    shipped = [each for each in report.checks if each.subject == PIPELINE and each.role in (Role.BACKEND, Role.PROBE)]
    return any(each.status == "failed" and not each.error for each in shipped)


def _share_of_gate(finding: Finding) -> float:
    share = finding.share_of_gate or 0
    if finding.status == "failed":
        return share if share > 1 else math.inf
    return min(share, 1) if finding.status == "held" else 0
