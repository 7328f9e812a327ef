"""Mean intersection over union, for one class a point or a sample. A negative label is ignored."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np


class SegmentationMetric:
    name = "mIoU"

    def __init__(self, class_names: Sequence[str] = ()) -> None:
        self._names = dict(enumerate(class_names))
        self.frames: list[np.ndarray] = []

    def add(self, predictions: Mapping[str, Any], labels: Any) -> None:
        truth, found = (np.asarray(each, int).ravel() for each in (labels, predictions["labels"]))
        truth, found = truth[truth >= 0], found[truth >= 0]
        classes = max(truth.max(initial=0), found.max(initial=0)) + 1
        parts = (truth[truth == found], truth, found[found >= 0])
        self.frames.append(np.array([np.bincount(part, minlength=classes) for part in parts]))

    def scorer(self) -> Callable[[np.ndarray], float]:
        counts = self._counts()
        return lambda weights: _mean(_overlaps(np.tensordot(weights, counts, 1)))

    def values(self) -> dict[str, float]:
        overlaps = _overlaps(self._counts().sum(axis=0))
        by_class = {f"IoU {self._names.get(label, label)}": value for label, value in overlaps.items()}
        return {self.name: _mean(overlaps), **by_class}

    def _counts(self) -> np.ndarray:
        """[frames, (correct, labelled, predicted), classes]."""
        classes = max(frame.shape[1] for frame in self.frames)
        return np.array([np.pad(frame, ((0, 0), (0, classes - frame.shape[1]))) for frame in self.frames])


def _mean(overlaps: Mapping[int, float]) -> float:
    return float(np.mean(list(overlaps.values()))) if overlaps else 0.0


def _overlaps(counts: np.ndarray) -> dict[int, float]:
    """The intersection over union of each class that has labels."""
    return {label: float(both / (truth + found - both)) for label, (both, truth, found) in enumerate(counts.T) if truth}
