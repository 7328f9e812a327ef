"""A metric on two backends over the same frames, and how sure its drop is."""

import math
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, Protocol

import numpy as np

from stagecast.errors import DataError
from stagecast.verify.measurements import MetricDrop

RESAMPLES = 200
FrameScore = Callable[[Any, Any], float]


class Metric(Protocol):
    """Scores one side's predictions against labels. For its main figure, called `name`, higher is better.

    It should keep only a few numbers for each frame. If it keeps them in a list `frames`, one entry a frame, an
    evaluation can be split into jobs.
    """

    name: str

    def add(self, predictions: Any, labels: Any) -> None:
        """Score one more frame."""

    def values(self) -> dict[str, float]:
        """The figures over all frames so far, by name. The main one is among them."""

    def scorer(self) -> Callable[[np.ndarray], float]:
        """A function from a weight for each frame to the main figure. The bootstrap calls it many times."""


def frame_numbers(parts: Sequence[Sized]) -> np.ndarray:
    """The frame of each row, once the frames' rows are concatenated."""
    return np.repeat(np.arange(len(parts)), [len(each) for each in parts])


class MeanMetric:
    """The mean of a user's `function(predictions, labels)`, for which higher is better."""

    def __init__(self, function: FrameScore) -> None:
        self.name = getattr(function, "func", function).__name__  # `func` is that of a functools.partial
        self._function = function
        self.frames: list[float] = []

    def add(self, predictions: Any, labels: Any) -> None:
        score = float(self._function(predictions, labels))
        if not math.isfinite(score):
            raise DataError(f"the metric {self.name} gave {score} for a frame; expected a finite number.")
        self.frames.append(score)

    def values(self) -> dict[str, float]:
        return {self.name: float(np.mean(self.frames))}

    def scorer(self) -> Callable[[np.ndarray], float]:
        return lambda weights: float(np.average(self.frames, weights=weights))


class PairedMetric:
    """`choose(predictions, labels)` gives a new metric that fits the first labelled frame, if there is one."""

    def __init__(self, choose: Callable[[Any, Any], Metric | None]) -> None:
        self._choose = choose
        self.sides: list[Metric] = []
        self._frames = 0
        self.unusable: str | None = None  # why labelled frames gave no metric

    def add(self, expected: Mapping[str, Any], actual: Mapping[str, Any], labels: Any) -> None:
        if labels is None or self.unusable:
            return
        if not self.sides:
            chosen = [self._choose(expected, labels) for _ in range(2)]
            self.sides = [metric for metric in chosen if metric]
        if not self.sides:
            self.unusable = "the metric: the task cannot read these labels, and verification.metric is not set"
            return
        for side, predictions in zip(self.sides, (expected, actual), strict=True):
            side.add(predictions, labels)
        self._frames += 1

    def result(self) -> MetricDrop | None:
        return metric_drop(self.sides, self._frames) if self._frames else None


def metric_drop(sides: Sequence[Metric], frames: int) -> MetricDrop:
    """`sides` are the reference's metric and the test's."""
    first, second = (side.scorer() for side in sides)
    # Both sides see the same resampled frames, so how hard a frame is cancels out.
    draws = np.random.default_rng(0).multinomial(frames, np.full(frames, 1 / frames), RESAMPLES)
    low, high = np.quantile([first(weights) - second(weights) for weights in draws], [0.025, 0.975])
    reference, test = (side.values() for side in sides)
    return MetricDrop(name=sides[0].name, frames=frames, reference=reference, test=test, interval=(low, high))
