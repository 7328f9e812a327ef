"""nuScenes' detection metric: average precision over centre distances, and the errors of the matches."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

DISTANCES = (0.5, 1.0, 2.0, 4.0)
ERROR_DISTANCE = DISTANCES.index(2.0)
ERRORS = ("translation", "scale", "orientation", "velocity")
RANGES = {"": (0, np.inf), " 0-30 m": (0, 30), " 30-50 m": (30, 50), " 50 m+": (50, np.inf)}
RECALLS = np.linspace(0, 1, 101)
# Recall and precision below 10% are left out, as noise.
FIRST_RECALL, LEAST_PRECISION = 11, 0.1

_ROW = np.dtype(
    [("frame", "i4"), ("label", "i4"), ("score", "f4"), ("hit", "?", len(DISTANCES)), ("error", "f4", len(ERRORS))]
)


class DetectionMetric:
    name = "mAP"

    def __init__(self, class_names: Sequence[str] = ()) -> None:
        self._names = dict(enumerate(class_names))
        self._rows: dict[str, list[np.ndarray]] = defaultdict(list)
        self._truths: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, predictions: Mapping[str, Any], labels: Mapping[str, Any]) -> None:
        scores = np.asarray(predictions["scores"])
        order = np.argsort(-scores, kind="stable")
        boxes, found = _with_velocity(predictions["boxes"])[order], np.asarray(predictions["labels"])[order]
        truths, classes = _with_velocity(labels["boxes"]), np.asarray(labels["classes"], int)
        distance = np.hypot(boxes[:, None, 0] - truths[:, 0], boxes[:, None, 1] - truths[:, 1])
        rows, columns = np.nonzero((distance < DISTANCES[-1]) & (found[:, None] == classes))
        by_score_then_distance = np.lexsort((distance[rows, columns], rows))
        rows, columns = rows[by_score_then_distance], columns[by_score_then_distance]
        gaps, errors = distance[rows, columns], _errors(boxes[rows], truths[columns])
        reach, true_reach = np.hypot(*boxes[:, :2].T), np.hypot(*truths[:, :2].T)

        for band, (near, far) in RANGES.items():
            inside, truly_inside = (near <= reach) & (reach < far), (near <= true_reach) & (true_reach < far)
            table = np.zeros(len(boxes), _ROW)
            table["frame"], table["label"], table["score"] = len(self._rows[band]), found, scores[order]
            eligible = inside[rows] & truly_inside[columns]
            for level, limit in enumerate(DISTANCES):
                pairs = _claim(np.flatnonzero(eligible & (gaps < limit)), rows, columns)
                table["hit"][rows[pairs], level] = True
                if level == ERROR_DISTANCE:
                    table["error"][rows[pairs]] = errors[pairs]
            self._rows[band].append(table[inside])
            self._truths[band].append(classes[truly_inside])

    def scorer(self) -> Callable[[np.ndarray], float]:
        """The mAP when each frame counts as often as its weight says."""
        classes = self._by_class("")

        def score(weights: np.ndarray) -> float:
            present = [(rows, total) for rows, frames in classes.values() if (total := weights[frames].sum())]
            return float(
                np.mean([_average_precision(rows, weights[rows["frame"]], total) for rows, total in present] or [0])
            )

        return score

    def values(self) -> dict[str, float]:
        """Means are over the classes that have a label."""
        result = {}
        for band in RANGES:
            classes = self._by_class(band)
            precisions = {
                label: _average_precision(rows, np.ones(len(rows)), len(frames))
                for label, (rows, frames) in classes.items()
            }
            if precisions:
                result[f"mAP{band}"] = float(np.mean(list(precisions.values())))
                errors = {label: _mean_errors(rows, len(frames)) for label, (rows, frames) in classes.items()}
                means = np.mean(list(errors.values()), axis=0).tolist()
                result |= {f"{name} error{band}": value for name, value in zip(ERRORS, means, strict=True)}
            for label, precision in precisions.items():
                title = f"{self._names.get(label, label)}{band}"
                result[f"AP {title}"] = precision
                if not band:
                    result |= {
                        f"{name} error {title}": value for name, value in zip(ERRORS, errors[label], strict=True)
                    }
        return result

    def _by_class(self, band: str) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Each class's predictions by falling score, and the frame of each of its labels."""
        rows, truths = np.concatenate(self._rows[band]), np.concatenate(self._truths[band])
        rows = rows[np.argsort(-rows["score"], kind="stable")]
        frames = np.repeat(np.arange(len(self._truths[band])), [len(each) for each in self._truths[band]])
        return {label: (rows[rows["label"] == label], frames[truths == label]) for label in np.unique(truths).tolist()}


def _with_velocity(boxes: Any) -> np.ndarray:
    given = np.asarray(boxes, float)
    result = np.full((len(given), 9), np.nan)
    result[:, : given.shape[-1]] = given
    return result


def _claim(pairs: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> list[int]:
    """Best first, each prediction takes the nearest label that is still free."""
    claimed, taken, last_row = [], set(), -1
    for pair, row, column in zip(pairs.tolist(), rows[pairs].tolist(), columns[pairs].tolist(), strict=True):
        if row != last_row and column not in taken:
            claimed.append(pair)
            taken.add(column)
            last_row = row
    return claimed


def _errors(boxes: np.ndarray, truths: np.ndarray) -> np.ndarray:
    gap = boxes - truths
    overlap = np.minimum(boxes[:, 3:6], truths[:, 3:6]).prod(axis=1)
    scale = 1 - overlap / (boxes[:, 3:6].prod(axis=1) + truths[:, 3:6].prod(axis=1) - overlap)
    turn = np.abs((gap[:, 6] + np.pi) % (2 * np.pi) - np.pi)
    return np.stack([np.hypot(*gap[:, :2].T), scale, turn, np.hypot(*gap[:, 7:].T)], axis=1)


def _average_precision(rows: np.ndarray, weights: np.ndarray, truths: float) -> float:
    counted = weights > 0
    if not counted.any():
        return 0.0
    weights = weights[counted]
    hits, total = (rows["hit"][counted].T * weights).cumsum(axis=1), weights.cumsum()
    curves = np.array([np.interp(RECALLS, each / truths, each / total, right=0) for each in hits])
    return float((curves[:, FIRST_RECALL:] - LEAST_PRECISION).clip(0).mean() / (1 - LEAST_PRECISION))


def _mean_errors(rows: np.ndarray, truths: int) -> list[float]:
    """Each error's running mean, averaged over the recalls that were reached. 1 where there is none."""
    hit = rows["hit"][:, ERROR_DISTANCE]
    scores = (
        np.interp(RECALLS, hit.cumsum() / truths, rows["score"], right=0)[FIRST_RECALL:] if hit.any() else np.zeros(0)
    )
    scores, matches, means = scores[scores > 0], rows[hit], []
    for errors in matches["error"].T.astype(float):
        known = ~np.isnan(errors)
        running = np.nancumsum(errors) / np.maximum(known.cumsum(), 1)
        is_defined = len(scores) and known.any()
        means.append(float(np.interp(scores, matches["score"][::-1], running[::-1]).mean()) if is_defined else 1.0)
    return means
