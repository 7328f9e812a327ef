"""Wall-clock timing with the device synchronized, which is the time that a caller waits."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from stagecast.runtime.backends.cuda_graphs import Replayer
from stagecast.runtime.backends.runner import GraphRunner
from stagecast.runtime.pipeline import StagedPipeline

REPEATS = 100


def elapsed_ms(work: Callable[[], Any], device: torch.device) -> float:
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return (time.perf_counter() - start) * 1e3


def device_ms(work: Callable[[], Any], repeats: int = REPEATS) -> float:
    """Median time on the device, as a CUDA graph, so that Python's share does not count."""
    replay = partial(Replayer(torch.device("cuda")), lambda _: work(), {})
    for _ in range(5):
        replay()
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]
    for start, end in events:
        start.record()
        replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)


def engine_ms(runner: GraphRunner, inputs: Mapping[str, torch.Tensor]) -> float:
    feeds = runner.prepare(inputs)
    execute = partial(runner.execute, feeds)
    if runner.capturable:
        return device_ms(execute)
    return statistics.median(elapsed_ms(execute, runner.device) for _ in range(REPEATS))


def summarize(times: Sequence[float]) -> dict[str, float]:
    ranked = sorted(times)
    return {
        "median_ms": statistics.median(ranked),
        "p99_ms": ranked[int(0.99 * len(ranked))],
        "calls": len(ranked),
    }


def time_frames(
    function: Callable[[Any], Any], frames: Sequence[Any], device: torch.device, calls: int, seconds: float
) -> list[float]:
    """Times of up to `calls` calls on the frames in rotation, stopping early once `seconds` have passed."""
    warm_up_calls = 3 if device.type == "cuda" else 1  # a repeated shape is recorded as a CUDA graph
    for frame in frames:
        for _ in range(warm_up_calls):
            function(frame)
    times: list[float] = []
    deadline = time.monotonic() + seconds
    for frame in itertools.islice(itertools.cycle(frames), calls):
        times.append(elapsed_ms(partial(function, frame), device))
        if len(times) >= len(frames) and time.monotonic() > deadline:
            break
    return times


@torch.no_grad()
def time_stages(pipeline: StagedPipeline, sample: Mapping[str, Any], repeats: int) -> dict[str, float]:
    """Each stage's median milliseconds when run on its own, so with launch costs that a CUDA graph hides."""
    times = defaultdict(list)
    for _ in range(repeats):
        context = pipeline.start(sample)
        for step in pipeline.steps:
            times[step.name].append(elapsed_ms(partial(step.run, context), pipeline.device))
    return {name: statistics.median(each) for name, each in times.items()}
