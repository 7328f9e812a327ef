"""The metric over a whole set of frames, which stream past."""

import sys
import time
from collections.abc import Callable, Collection, Sequence

from stagecast.errors import DataError, StagecastError
from stagecast.model.config import Factory
from stagecast.model.labels import LABELS
from stagecast.model.samples import Sample, model_inputs
from stagecast.runtime.loading import PipelineCache
from stagecast.verify.measurements import Measurements, Role
from stagecast.verify.pipeline_checks import paired_metric, pipeline_check, reference_predictor
from stagecast.verify.reference import named
from stagecast.verify.scenarios import runnable_endpoints
from stagecast.verify.task import Task

PROGRESS_SECONDS = 5


def evaluate(
    pipelines: PipelineCache,
    read: Callable[[int], Sample],
    indices: Sequence[int],
    names: Sequence[str],
    task: Task,
    function: Factory | None,
    starts: Collection[int] = (),
) -> Measurements:
    """Each side is scored against the labels. The sides are not compared here, so nothing of a frame is kept.

    `starts` are the frames at which a sequence begins.
    """
    manifest = pipelines.manifest
    ref, *endpoints = runnable_endpoints(manifest)
    if not endpoints:
        raise StagecastError("no backend but PyTorch can run this variant here, so there is nothing to evaluate.")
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

    result = Measurements()
    for endpoint, metric in metrics.items():
        check = pipeline_check(Role.BACKEND, ref, endpoint, manifest.precision, task)
        check.executed_by = {name: runner.executed_by for name, runner in tests[endpoint].runners.items()}
        check.frames, check.metric = len(indices), metric.result()
        result.checks.append(check)
    return result
