"""Timing a variant on each backend that the machine runs, with the card to itself."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from stagecast.model.stages import Backend
from stagecast.verify.reports import Timings
from stagecast.workflow.job import Job
from stagecast.workflow.manifest import Assembly
from stagecast.workflow.planned import listed_frames
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards

CALLS = 1000
SECONDS = 5.0
MOST_STAGE_CALLS = 30


class BenchmarkVariant(Step):
    is_stored = False

    assembly: Assembly

    class Inputs(NamedTuple):
        model: Path
        graphs: list[Path]
        builds: list[Path]
        tunings: list[Path]
        samples: Path
        gate: Path

    class Outputs(NamedTuple):
        timings: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        return cls(assembly=Assembly.of(model))

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        target = self.assembly.machine.target
        with job.gpu(target, alone=True):
            from stagecast.model.samples import copied, load_sample
            from stagecast.runtime.timing import summarize, time_frames, time_stages
            from stagecast.verify.scenarios import runnable_endpoints
            from stagecast.workflow.rebuilding import planned_pipelines

            pipelines, _, _ = planned_pipelines(job, self.assembly, inputs)
            rows: list[dict[str, Any]] = []
            for endpoint in runnable_endpoints(pipelines.manifest):
                pipeline = pipelines.get(endpoint.backend, endpoint.device)
                files = listed_frames(inputs.samples)
                samples = [copied(load_sample(path, has_labels=False), pipeline.device) for path in files]
                times = time_frames(pipeline, samples, pipeline.device, CALLS, SECONDS)
                stage_calls = max(1, min(len(times) // 4, MOST_STAGE_CALLS))
                rows.append(
                    {
                        "backend": str(endpoint),
                        "precision": "fp32" if endpoint.backend is Backend.PYTORCH else job.wildcards["precision"],
                        **summarize(times),
                        "stages_ms": time_stages(pipeline, samples[0], stage_calls),
                        "executed_by": {name: runner.executed_by for name, runner in pipeline.runners.items()},
                        "capture_blocker": pipeline.capture_blocker,
                    }
                )
        timings = Timings.model_validate(
            {"target": target.name, "timings": rows, "covers": pipelines.manifest.identity()}
        )
        job.ledger(outputs.timings.parents[1]).write_text(outputs.timings, timings.as_text())
