"""A deployed model as a program meets it: frames in host memory, sizes that it has not seen, and a long life."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pynvml
import torch

import stagecast
from benchmarks.cases import CASES, Frames, deploy, variant_of
from benchmarks.engines import CUDA
from benchmarks.first_frames import first_frames, of_many_sizes
from benchmarks.memory import used_mib
from stagecast.runtime.pipeline import StagedPipeline
from stagecast.runtime.timing import elapsed_ms, summarize, time_frames

SENSOR_PERIOD_SECONDS = 0.05


def by_source(pipeline: StagedPipeline, clouds: list[torch.Tensor]) -> dict[str, float]:
    """Median milliseconds, by where the points are."""
    buffers = [pipeline.host_buffer(cloud.shape) for cloud in clouds]
    for buffer, cloud in zip(buffers, clouds, strict=True):
        buffer[:] = cloud.numpy()
    sources = {
        "device": [cloud.cuda() for cloud in clouds],
        "array": [cloud.numpy() for cloud in clouds],
        "host_buffer": buffers,
    }

    def predict(points: Any) -> None:
        pipeline({"points": points})

    results = {}
    for name, frames in sources.items():
        results[f"{name}_ms"] = summarize(time_frames(predict, frames, CUDA, calls=500, seconds=1))["median_ms"]
        results[f"{name}_at_sensor_rate_ms"] = _at_sensor_rate(predict, frames)
    return results


def _at_sensor_rate(predict: Callable[[Any], None], frames: Sequence[Any]) -> float:
    """Between frames the caches cool, and torch's threads fall asleep."""
    times = []
    for frame in [*frames] * 4:
        time.sleep(SENSOR_PERIOD_SECONDS)
        times.append(elapsed_ms(partial(predict, frame), CUDA))
    return statistics.median(times)


def growth(variant: Path, cloud: torch.Tensor, loads: int, frames: int) -> dict[str, float]:
    """MiB of GPU memory, from the second and the middle load to the last, and from the hundredth frame to the last."""
    pynvml.nvmlInit()
    samples = [{"points": each.numpy()} for each in of_many_sizes(cloud)]
    closed = []
    for _ in range(loads):
        with stagecast.load(variant) as pipeline:
            pipeline(samples[0])
        closed.append(used_mib())
    with stagecast.load(variant) as pipeline:
        running = []
        for number in range(frames):
            pipeline(samples[number % len(samples)])
            if number in (99, frames - 1):
                running.append(used_mib())
    return {
        "closed_mib": closed[-1],
        "growth_over_loads_mib": closed[-1] - closed[1],
        "growth_over_later_loads_mib": closed[-1] - closed[loads // 2],
        "running_mib": running[-1],
        "growth_over_frames_mib": running[-1] - running[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[name for name, case in CASES.items() if not case.engines_only])
    parser.add_argument("--loads", type=int, default=50)
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="real frames; else simulated")
    parser.add_argument("--work", type=Path, default=Path(".stagecast/benchmark"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU.\n")
    frames, variant = Frames(options.data), variant_of(options.model, options.work)
    deploy([options.model], frames, options.work)
    clouds = frames.main()
    results = first_frames(variant, frames)
    with stagecast.load(variant) as pipeline:
        results |= by_source(pipeline, clouds)
    results |= growth(variant, clouds[0], options.loads, options.frames)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
