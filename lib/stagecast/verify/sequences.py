"""Checking a model that keeps state: each side runs the frames in their order, from its start."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from stagecast.model.samples import Sample
from stagecast.runtime.pipeline import StagedPipeline
from stagecast.verify.comparison import Reference
from stagecast.verify.rounding import Predictor, rounded_runs

GROWTH = 2  # from the first half of the frames to the second
FEWEST_FRAMES = 4


def restarting(pipeline: StagedPipeline, length: int) -> Callable[[Sample], Any]:
    """The pipeline as a function that resets it before the first frame, and after each `length` frames."""
    calls = itertools.count()

    def predict(sample: Sample) -> Any:
        if next(calls) % length == 0:
            pipeline.reset()
        return pipeline(sample)

    return predict


def rounded_sequences(new_reference: Callable[[], Predictor], precision: str) -> list[Reference]:
    """Each draw of rounding runs the sequence from its start, and so gets a model of its own once it is needed."""

    @cache
    def run_of(draw: int) -> Predictor:
        return list(rounded_runs(new_reference(), precision))[draw]

    def predict(draw: int, sample: Sample) -> dict[str, Any]:
        return run_of(draw)(sample)

    draws = len(list(rounded_runs(dict, precision)))  # only counted, so any callable serves as the model
    return [Reference(partial(predict, draw)) for draw in range(draws)]


def growth_note(side: str, errors: Sequence[float]) -> str:
    half = len(errors) // 2
    if len(errors) < FEWEST_FRAMES:
        trend = "there are too few frames to tell whether it grows"
    elif statistics.fmean(errors[-half:]) > GROWTH * statistics.fmean(errors[:half]):
        trend = "it GROWS, so verify on as many frames as a sequence will have"
    else:
        trend = "it does not grow"
    stride = max(len(errors) // 8, 1)
    shown = ", ".join(f"{error:.2g}" for error in errors[::stride])
    return f"along the sequence of {len(errors)} frames, the error of {side} is {shown}: {trend}"
