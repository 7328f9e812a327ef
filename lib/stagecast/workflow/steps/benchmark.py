"""Timing a variant on each backend that the machine runs, with the card to itself."""

from typing import Any

from stagecast.model.stages import Backend
from stagecast.runtime.paths import frame_files
from stagecast.verify.reports import Timings
from stagecast.workflow.job import Job

CALLS, SECONDS = 1000, 5.0


def benchmark(job: Job) -> None:
    with job.gpu(alone=True):
        import safetensors.torch

        from stagecast.runtime.loading import PipelineCache
        from stagecast.runtime.timing import summarize, time_frames, time_stages
        from stagecast.verify.scenarios import runnable_endpoints

        cache = PipelineCache(job.variant)
        rows: list[dict[str, Any]] = []
        for endpoint in runnable_endpoints(cache.manifest):
            pipeline = cache.get(endpoint.backend, endpoint.device)
            files = frame_files(job.paths.recorded("verify"))
            samples = [safetensors.torch.load_file(path, device=str(pipeline.device)) for path in files]
            times = time_frames(pipeline, samples, pipeline.device, CALLS, SECONDS)
            rows.append(
                {
                    "backend": str(endpoint),
                    "precision": "fp32" if endpoint.backend is Backend.PYTORCH else job.wildcards["precision"],
                    **summarize(times),
                    "stages_ms": time_stages(pipeline, samples[0], max(1, min(len(times) // 4, 30))),
                    "executed_by": {name: runner.executed_by for name, runner in pipeline.runners.items()},
                    "capture_blocker": pipeline.capture_blocker,
                }
            )
    Timings.model_validate({"target": job.target.name, "timings": rows}).write(job.variant.benchmark)
