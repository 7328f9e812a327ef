"""Timing a variant's pipeline on the user's frames, to choose between engines and accelerated modules."""

import statistics
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

from stagecast.atomic import copy_file
from stagecast.hashing import file_hash
from stagecast.model.samples import copied, load_sample
from stagecast.model.stages import Backend
from stagecast.runtime.backends.triton_cache import collecting_kernels
from stagecast.runtime.loading import PipelineCache
from stagecast.runtime.paths import KERNELS, WARM_UP_FRAME, VariantPaths
from stagecast.runtime.pipeline import StagedPipeline
from stagecast.runtime.records import Manifest, Tuning
from stagecast.runtime.startup import write_kernels
from stagecast.runtime.timing import elapsed_ms

WARM_ROUNDS = 3
TIMED_ROUNDS = 20
# A module replaces an engine only if a frame then takes at most this share of the time, so that noise decides nothing.
CLEAR_GAIN = 0.95


def tune(
    paths: VariantPaths, manifest: Manifest, undecided: Sequence[str], frames: Sequence[Path], folder: Path
) -> Tuning:
    """The files that the result lists are written to `folder`."""

    def frame_ms(accelerated: Collection[str]) -> float:
        with open_pipeline(paths, manifest, accelerated) as pipeline:
            return _frame_ms(pipeline, frames)

    configured = [name for name, graph in manifest.graphs.items() if graph.accelerated]
    largest = max(frames, key=lambda path: path.stat().st_size)
    with collecting_kernels() as triton_files:
        tuning = choose_runners(configured, undecided, frame_ms)
        pipeline = open_pipeline(paths, manifest, tuning.accelerated)
        pipeline.warm_up(load_sample(largest, has_labels=False))
    with pipeline:
        write_kernels(folder / KERNELS, pipeline, triton_files)
    copy_file(largest, folder / WARM_UP_FRAME)
    tuning.files = {name: file_hash(folder / name) for name in (KERNELS, WARM_UP_FRAME)}
    return tuning


def choose_runners(
    configured: Sequence[str], undecided: Sequence[str], frame_ms: Callable[[Collection[str]], float]
) -> Tuning:
    """Each undecided stage is tried in turn. `frame_ms` times the pipeline with these stages accelerated."""
    tuning = Tuning(accelerated=list(configured))
    if not undecided:
        return tuning
    best_ms = frame_ms(configured)
    for stage in undecided:
        engine_ms = best_ms
        module_ms = frame_ms([*tuning.accelerated, stage])
        choice = "its engine"
        if module_ms <= CLEAR_GAIN * engine_ms:
            choice = "its accelerated module"
            best_ms = module_ms
            tuning.accelerated.append(stage)
        tuning.notes.append(
            f"{stage}: runs on {choice}. A frame takes {engine_ms:.3f} ms with the engine, "
            f"and {module_ms:.3f} ms with the module"
        )
    return tuning


def open_pipeline(paths: VariantPaths, manifest: Manifest, accelerated: Collection[str]) -> StagedPipeline:
    """The variant with just these stages accelerated. It is not warmed up."""
    changed = manifest.model_copy(deep=True)
    for name, graph in changed.graphs.items():
        graph.accelerated = name in accelerated
    return PipelineCache(paths, changed, warm_up=False).get(Backend.TENSORRT, "cuda")


def _frame_ms(pipeline: StagedPipeline, frames: Sequence[Path]) -> float:
    """The mean of each frame's quickest call, so that other work on the host or the card decides nothing.

    The frames take turns, as from a sensor. One that came twice in a row would get kernels for its own shapes.
    """
    samples = [copied(load_sample(path, has_labels=False), pipeline.device) for path in frames]
    for sample in samples * WARM_ROUNDS:
        pipeline(sample)
    rounds = [
        [elapsed_ms(partial(pipeline, sample), pipeline.device) for sample in samples] for _ in range(TIMED_ROUNDS)
    ]
    return statistics.mean(map(min, zip(*rounds, strict=True)))
