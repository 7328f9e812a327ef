"""The metric over a whole set of frames, read one at a time. Each job scores a share, and one job merges them."""

import sys
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from stagecast.errors import ConfigError, DataError, StagecastError
from stagecast.model.config import Factory
from stagecast.model.labels import LABELS
from stagecast.model.samples import Sample, model_inputs
from stagecast.runtime.loading import PipelineCache
from stagecast.verify.measurements import Check, Measurements, Role
from stagecast.verify.metric import Metric, metric_drop
from stagecast.verify.pipeline_checks import paired_metric, pipeline_check, reference_predictor
from stagecast.verify.reference import named
from stagecast.verify.scenarios import runnable_endpoints
from stagecast.verify.task import Task

PROGRESS_SECONDS = 5


class Scores(NamedTuple):
    """One backend on some frames."""

    check: Check
    sides: list[Metric]  # the reference's and the backend's; none if there was no frame


def score_frames(
    pipelines: PipelineCache,
    read: Callable[[int], Sample],
    indices: Sequence[int],
    names: Sequence[str],
    task: Task,
    function: Factory | None,
    starts: Collection[int] = (),
) -> list[Scores]:
    """Each side is scored against the labels. The sides are not compared here, so nothing of a frame is kept.

    `starts` are the frames at which a sequence begins.
    """
    manifest = pipelines.manifest
    ref, *endpoints = runnable_endpoints(manifest)
    if not endpoints:
        raise StagecastError("no backend but PyTorch can run this variant here, so there is nothing to evaluate.")
    # A whole set takes hours on the CPU, where nothing will be deployed.
    endpoints = [each for each in endpoints if each.device != "cpu"] or endpoints
    reference = reference_predictor(pipelines, ref, names)
    tests = {each: pipelines.get(each.backend, each.device) for each in endpoints}
    metrics = {each: paired_metric(function, pipelines.project, task) for each in endpoints}
    last_shown = time.monotonic()
    for done, index in enumerate(indices, start=1):
        sample = read(index)
        if LABELS not in sample:
            raise DataError(f"frame {index} has no '{LABELS}'. Give labelled frames in data.evaluate.")
        if index in starts:
            reference = reference_predictor(pipelines, ref, names)
            for pipeline in tests.values():
                pipeline.reset()
        inputs = model_inputs(sample)
        expected = reference(inputs)
        for endpoint, metric in metrics.items():
            metric.add(expected, named(tests[endpoint](inputs), names), sample[LABELS])
            if metric.unusable:
                raise DataError(f"{metric.unusable}.")
        if time.monotonic() - last_shown > PROGRESS_SECONDS:
            print(f"{manifest.model}/{manifest.precision}: evaluated {done} of {len(indices)} frames", file=sys.stderr)
            last_shown = time.monotonic()

    result = []
    for endpoint, metric in metrics.items():
        check = pipeline_check(Role.BACKEND, ref, endpoint, manifest.precision, task)
        check.executed_by = {name: runner.executed_by for name, runner in tests[endpoint].runners.items()}
        check.frames = len(indices)
        result.append(Scores(check, metric.sides))
    return result


def merge_scores(shards: Sequence[Sequence[Scores]]) -> Measurements:
    """The shards come in the frames' order, so the figures are those that one job would give."""
    backends_by_job = {tuple(each.check.test for each in shard) for shard in shards}
    if len(backends_by_job) > 1:
        raise StagecastError("the jobs of this evaluation ran other backends. Give every node the same installation.")
    result = Measurements()
    for parts in zip(*shards, strict=True):
        scored = [each for each in parts if each.check.frames]
        if not scored:
            raise DataError("no frame is left to evaluate. Give more, or a source of their own in data.evaluate.")
        frames = sum(each.check.frames for each in scored)
        sides = [_joined(metrics) for metrics in zip(*(each.sides for each in scored), strict=True)]
        check = scored[0].check.model_copy(update={"frames": frames, "metric": metric_drop(sides, frames)})
        result.checks.append(check)
    return result


def _joined(metrics: Sequence[Any]) -> Metric:
    first, *others = metrics
    if others and not isinstance(getattr(first, "frames", None), list):
        raise ConfigError(
            f"evaluation_jobs: the metric {first.name} keeps no list `frames`, so its jobs cannot be merged. "
            "Give it one, with an entry for each frame, or set evaluation_jobs to 1."
        )
    for other in others:
        first.frames.extend(other.frames)
    return first
