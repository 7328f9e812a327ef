"""The metric over a whole set of frames, on every backend that the machine runs."""

import sys
import time

from stagecast.errors import DataError, StagecastError
from stagecast.model.config import AUTO, Data, Factory, Verification
from stagecast.model.dependencies import Watcher
from stagecast.model.stages import BoxSelection
from stagecast.runtime.records import Search
from stagecast.verify.gates import Gates
from stagecast.verify.measurements import PIPELINE, Check, Measurements, Role
from stagecast.verify.reports import Evaluation
from stagecast.verify.verdict import judge_check
from stagecast.workflow.job import PROJECT, Job

PROGRESS_SECONDS = 5


def evaluate(job: Job) -> None:
    with job.gpu():
        from stagecast.model.samples import LABELS, model_inputs
        from stagecast.model.split import Part, split_frames
        from stagecast.runtime.loading import PipelineCache
        from stagecast.verify.pipeline_checks import named, paired_metric, reference_predictor
        from stagecast.verify.scenarios import runnable_endpoints

        cache, names, watcher = PipelineCache(job.variant), job.plan.predictions, Watcher(PROJECT)
        ref, *endpoints = runnable_endpoints(cache.manifest)
        if not endpoints:
            raise StagecastError("no backend but PyTorch can run this variant here, so there is nothing to evaluate.")
        reference = reference_predictor(cache, ref, names)
        pipelines = {each: cache.get(each.backend, each.device) for each in endpoints}
        function = job.settings["metric"] and Factory(**job.settings["metric"])
        with watcher.watching("data"):
            frames = split_frames(Data(**job.settings["data"]), PROJECT, job.settings["quantization_frames"]).evaluate
            metrics = {each: paired_metric(function, cache.project, pipelines[each].model) for each in endpoints}

        if job.wildcards["precision"] == AUTO:
            searched = set(Search.read(job.paths.search).frames_used)
            frames = Part(frames.source, [index for index in frames.indices if index not in searched])
        last_shown = time.monotonic()
        for done, index in enumerate(frames.indices, start=1):
            with watcher.watching("data"):
                sample = frames.source[index]
            if LABELS not in sample:
                raise DataError(f"frame {index} has no '{LABELS}'. Give labelled frames in data.evaluate.")
            inputs = model_inputs(sample)
            expected = named(reference(inputs), names)
            for each, pipeline in pipelines.items():
                metrics[each].add(expected, named(pipeline(inputs), names), sample[LABELS])
            if time.monotonic() - last_shown > PROGRESS_SECONDS:
                print(
                    f"{job.model}/{job.wildcards['precision']}: evaluated {done} of {len(frames)} frames",
                    file=sys.stderr,
                )
                last_shown = time.monotonic()

    checks = []
    for each, metric in metrics.items():
        if metric.unusable:
            raise DataError(f"{metric.unusable}.")
        executed_by = {name: runner.executed_by for name, runner in pipelines[each].runners.items()}
        checks.append(
            Check(
                subject=PIPELINE,
                role=Role.BACKEND,
                ref=str(ref),
                test=str(each),
                executed_by=executed_by,
                frames=len(frames),
                metric=metric.result(),
            )
        )
    Measurements(checks=checks).write(job.variant.evaluation_checks)
    job.dependencies = [watcher.dependencies("data"), job.plan.data, *job.plan.metric_code]


def judge_evaluation(job: Job) -> None:
    """evaluation.json is no output of the rule, so that it stays when the gate fails."""
    gates = Gates(
        Verification(**job.settings["verification"]),
        job.wildcards["precision"],
        BoxSelection(),
        {},
        {},
        is_whole_set=True,
    )
    checks = [judge_check(check, gates) for check in Measurements.read(job.variant.evaluation_checks).checks]
    Evaluation(checks=checks).write(job.variant.evaluation)
    job.written.append(job.variant.evaluation)
    if failed := [f"{check.test}: {each}" for check in checks for each in check.findings if each.status == "failed"]:
        raise StagecastError("; ".join(failed))
    job.variant.evaluation_gate.touch()
