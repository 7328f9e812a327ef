"""COCO's mean average precision over overlaps from 0.5 to 0.95, without its crowds and size classes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stagecast.verify.metric import frame_numbers

OVERLAPS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
MOST_BOXES = 100  # of one class in one frame

# One prediction. `hit` says, for each of OVERLAPS, whether it found a label.
_ROW = np.dtype([("frame", "i4"), ("label", "i4"), ("score", "f8"), ("hit", "?", len(OVERLAPS))])


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The intersection over union of each of the first boxes with each of the second."""
    top_left = np.maximum(first[:, None, :2], second[:, :2])
    bottom_right = np.minimum(first[:, None, 2:], second[:, 2:])
    sides = bottom_right - top_left
    shared = sides.clip(0).prod(axis=2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second)]
    union = areas[0][:, None] + areas[1] - shared
    # Two boxes without an area overlap if they are the same.
    same = (first[:, None] == second).all(axis=2)
    return np.divide(shared, union, out=same.astype(float), where=union > 0)


class CocoMetric:
    name = "mAP"

    def __init__(self, class_names: Sequence[str] = (), decode: Callable[[Any], Mapping[str, Any]] = dict) -> None:
        self._names = dict(enumerate(class_names))
        self._decode = decode
        self.frames: list[tuple[np.ndarray, np.ndarray]] = []  # the predictions, and the labels' classes

    def add(self, predictions: Mapping[str, Any], labels: Mapping[str, Any]) -> None:
        decoded = self._decode(predictions)
        boxes, scores, found = (np.asarray(decoded[key]) for key in ("boxes", "scores", "labels"))
        truths = np.asarray(labels["boxes"], float).reshape(-1, 4)
        classes = np.asarray(labels["classes"], int)
        order = np.argsort(-scores, kind="stable")
        tables = [np.zeros(0, _ROW)]
        for label in np.unique(found):
            chosen = order[found[order] == label][:MOST_BOXES]
            table = np.zeros(len(chosen), _ROW)
            table["label"] = label
            table["score"] = scores[chosen]
            table["hit"] = _hits(overlaps(boxes[chosen].astype(float), truths[classes == label]))
            tables.append(table)
        self.frames.append((np.concatenate(tables), classes))

    def scorer(self) -> Callable[[np.ndarray], float]:
        """A function that gives the mAP when each frame counts as often as its weight says."""
        classes = self._by_class()
        return lambda weights: _mean(_precisions(classes, weights))

    def values(self) -> dict[str, float]:
        precisions = _precisions(self._by_class(), np.ones(len(self.frames)))
        by_class = {f"AP {self._names.get(label, label)}": value for label, value in precisions.items()}
        return {self.name: _mean(precisions), **by_class}

    def _by_class(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Each class's predictions by falling score, and the frame of each of its labels."""
        tables, classes = zip(*self.frames, strict=True)
        rows = np.concatenate(tables)
        rows["frame"] = frame_numbers(tables)
        truths = np.concatenate(classes)
        frames = frame_numbers(classes)
        rows = rows[np.argsort(-rows["score"], kind="stable")]
        return {label: (rows[rows["label"] == label], frames[truths == label]) for label in np.unique(truths).tolist()}


def _hits(overlap: np.ndarray) -> np.ndarray:
    """Best first, each prediction takes the free label that it overlaps most."""
    hits = np.zeros((len(overlap), len(OVERLAPS)), bool)
    if not overlap.size:
        return hits
    is_free = np.ones((len(OVERLAPS), overlap.shape[1]), bool)
    for row, candidates in enumerate(overlap):
        offered = np.where(is_free, candidates, -1)
        hits[row] = offered.max(axis=1) >= OVERLAPS
        best_labels = offered.argmax(axis=1)
        is_free[hits[row], best_labels[hits[row]]] = False
    return hits


def _precisions(classes: Mapping[int, tuple[np.ndarray, np.ndarray]], weights: np.ndarray) -> dict[int, float]:
    result = {}
    for label, (rows, frames) in classes.items():
        if total := weights[frames].sum():
            row_frames = rows["frame"]
            is_counted = weights[row_frames] > 0
            counted = rows[is_counted]
            result[label] = _average_precision(counted["hit"], weights[counted["frame"]], total)
    return result


def _average_precision(hits: np.ndarray, weights: np.ndarray, truths: float) -> float:
    curves = []
    for true_positives in (hits.T * weights).cumsum(axis=1):
        precision = true_positives / weights.cumsum()
        recall = true_positives / truths
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        best_from_here = np.append(best_from_here, 0)  # for the recalls that are never reached
        curves.append(best_from_here[np.searchsorted(recall, RECALLS)])
    return float(np.mean(curves))


def _mean(precisions: Mapping[int, float]) -> float:
    return float(np.mean(list(precisions.values()) or [0]))
