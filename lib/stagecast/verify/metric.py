"""A metric on two backends over the same frames, and how sure its drop is."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from stagecast.errors import DataError
from stagecast.verify.comparator import are_detections
from stagecast.verify.measurements import MetricDrop
from stagecast.lidar.detection_metric import DetectionMetric
from stagecast.verify.tasks.segmentation_metric import SegmentationMetric

RESAMPLES = 200
FrameScore = Callable[[Any, Any], float]


class Metric(Protocol):
    name: str

    def add(self, predictions: Any, labels: Any) -> None: ...
    def values(self) -> dict[str, float]: ...
    def scorer(self) -> Callable[[np.ndarray], float]: ...


class MeanMetric:
    """The mean of a user's `function(predictions, labels)`, for which higher is better."""

    def __init__(self, function: FrameScore) -> None:
        self.name, self._function = getattr(function, "func", function).__name__, function
        self._scores: list[float] = []

    def add(self, predictions: Any, labels: Any) -> None:
        if not math.isfinite(score := float(self._function(predictions, labels))):
            raise DataError(f"the metric {self.name} gave {score} for a frame; expected a finite number.")
        self._scores.append(score)

    def values(self) -> dict[str, float]:
        return {self.name: float(np.mean(self._scores))}

    def scorer(self) -> Callable[[np.ndarray], float]:
        return lambda weights: float(np.average(self._scores, weights=weights))


class PairedMetric:
    """The first labelled frame decides which metric fits, unless `function` is given."""

    def __init__(self, function: FrameScore | None, class_names: Sequence[str] = ()) -> None:
        self._function, self._class_names = function, class_names
        self._sides: list[Metric] = []
        self._frames = 0
        self.unusable: str | None = None  # why labelled frames gave no metric

    def add(self, expected: Mapping[str, Any], actual: Mapping[str, Any], labels: Any) -> None:
        if labels is None or self.unusable:
            return
        if not self._sides:
            if (make := self._choose(expected, labels)) is None:
                self.unusable = "the metric: the labels are not boxes or classes, and verification.metric is not set"
                return
            self._sides = [make(), make()]
        for side, predictions in zip(self._sides, (expected, actual), strict=True):
            side.add(predictions, labels)
        self._frames += 1

    def result(self) -> MetricDrop | None:
        if not self._frames:
            return None
        first, second = (side.scorer() for side in self._sides)
        # Both sides see the same resampled frames, so how hard a frame is cancels out.
        draws = np.random.default_rng(0).multinomial(self._frames, np.full(self._frames, 1 / self._frames), RESAMPLES)
        low, high = np.quantile([first(weights) - second(weights) for weights in draws], [0.025, 0.975])
        reference, test = (side.values() for side in self._sides)
        return MetricDrop(
            name=self._sides[0].name, frames=self._frames, reference=reference, test=test, interval=(low, high)
        )

    def _choose(self, predictions: Mapping[str, Any], labels: Any) -> Callable[[], Metric] | None:
        if function := self._function:
            return lambda: MeanMetric(function)
        if are_detections(predictions) and isinstance(labels, Mapping) and {"boxes", "classes"} <= labels.keys():
            return lambda: DetectionMetric(self._class_names)
        if "labels" in predictions and getattr(labels, "shape", None) == predictions["labels"].shape:
            return lambda: SegmentationMetric(self._class_names)
        return None
