"""nuScenes' detection metric: average precision over centre distances, and the errors of the matches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stagecast.verify.metric import frame_numbers

DISTANCES = (0.5, 1.0, 2.0, 4.0)  # metres within which a prediction finds a label; AP is the mean over these
ERROR_DISTANCE = DISTANCES.index(2.0)  # the errors are those of the matches at this one
ERRORS = ("translation", "scale", "orientation", "velocity")
# Bands of distance from the sensor, each by the suffix of its figures' names.
RANGES = {"": (0, np.inf), " 0-30 m": (0, 30), " 30-50 m": (30, 50), " 50 m+": (50, np.inf)}
RECALLS = np.linspace(0, 1, 101)
# Recall and precision below 10% are left out, as noise.
FIRST_RECALL = 11  # an index into RECALLS
LEAST_PRECISION = 0.1


def smallest_turn(angles: np.ndarray) -> np.ndarray:
    """How far each angle is from a whole number of turns, from 0 to pi."""
    shifted = (angles + np.pi) % (2 * np.pi)
    return np.abs(shifted - np.pi)


class DetectionMetric:
    name = "mAP"
    errors: tuple[str, ...] = ERRORS
    scores_absent_classes = False  # whether a class with no label counts in the means, with an AP of 0

    def __init__(self, class_names: Sequence[str] = (), decode: Callable[[Any], Mapping[str, Any]] = dict) -> None:
        self._decode = decode
        self._names = dict(enumerate(class_names))
        self.frames: list[dict[str, tuple[np.ndarray, np.ndarray]]] = []  # by range: predictions, labels' classes

    def add(self, predictions: Mapping[str, Any], labels: Mapping[str, Any]) -> None:
        self._add_decoded(self._decode(predictions), labels)

    def _add_decoded(self, predictions: Mapping[str, Any], labels: Mapping[str, Any]) -> None:
        scores = np.asarray(predictions["scores"])
        order = _best_first(scores)
        boxes = with_velocity(predictions["boxes"])[order]
        found = np.asarray(predictions["labels"])[order]
        truths = with_velocity(labels["boxes"])
        classes = np.asarray(labels["classes"], int)

        # Every pair that might match: prediction `rows[i]` with label `columns[i]`.
        distance = np.hypot(boxes[:, None, 0] - truths[:, 0], boxes[:, None, 1] - truths[:, 1])
        rows, columns = np.nonzero((distance < DISTANCES[-1]) & (found[:, None] == classes))
        by_score_then_distance = np.lexsort((distance[rows, columns], rows))
        rows, columns = rows[by_score_then_distance], columns[by_score_then_distance]
        gaps = distance[rows, columns]
        errors = self._pair_errors(boxes[rows], truths[columns], classes[columns])
        box_ranges, truth_ranges = np.hypot(*boxes[:, :2].T), np.hypot(*truths[:, :2].T)

        fields = [("hit", "?", len(DISTANCES)), ("error", "f4", len(self.errors))]
        row_type = np.dtype([("frame", "i4"), ("label", "i4"), ("score", "f4"), *fields])
        frame = {}
        for band, (near, far) in RANGES.items():
            box_is_inside = (near <= box_ranges) & (box_ranges < far)
            truth_is_inside = (near <= truth_ranges) & (truth_ranges < far)
            table = np.zeros(len(boxes), row_type)
            table["label"] = found
            table["score"] = scores[order]
            eligible = box_is_inside[rows] & truth_is_inside[columns]
            for level, limit in enumerate(DISTANCES):
                pairs = _match_greedily(np.flatnonzero(eligible & (gaps < limit)), rows, columns)
                table["hit"][rows[pairs], level] = True
                if level == ERROR_DISTANCE:
                    table["error"][rows[pairs]] = errors[pairs]
            # Worst first, so that `_best_first` over all frames keeps this order among equal scores.
            frame[band] = table[box_is_inside][::-1], classes[truth_is_inside]
        self.frames.append(frame)

    def scorer(self) -> Callable[[np.ndarray], float]:
        """The mAP when each frame counts as often as its weight says."""
        classes = self._by_class("")

        def score(weights: np.ndarray) -> float:
            precisions = []
            for rows, frames in classes.values():
                total = weights[frames].sum()
                if total or self.scores_absent_classes:
                    precisions.append(_average_precision(rows, weights[rows["frame"]], total))
            return float(np.mean(precisions or [0]))

        return score

    def values(self) -> dict[str, float]:
        result = {}
        for band in RANGES:
            precisions, errors = {}, {}
            for label, (rows, frames) in self._by_class(band).items():
                if len(frames) or (self.scores_absent_classes and not band):
                    precisions[label] = _average_precision(rows, np.ones(len(rows)), len(frames))
                    errors[label] = self._class_errors(label, rows, len(frames))
            if precisions:
                result[f"mAP{band}"] = float(np.mean(list(precisions.values())))
            for name in self.errors:
                if known := [each[name] for each in errors.values() if name in each]:
                    result[f"{name} error{band}"] = float(np.mean(known))
            for label, precision in precisions.items():
                title = f"{self._names.get(label, label)}{band}"
                result[f"AP {title}"] = precision
                if not band:
                    result |= {f"{name} error {title}": value for name, value in errors[label].items()}
        return result

    def _pair_errors(self, boxes: np.ndarray, truths: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """A row for each pair, and a column for each of `errors`."""
        gap = boxes - truths
        overlap = np.minimum(boxes[:, 3:6], truths[:, 3:6]).prod(axis=1)
        scale = 1 - overlap / (boxes[:, 3:6].prod(axis=1) + truths[:, 3:6].prod(axis=1) - overlap)
        turn = smallest_turn(gap[:, 6])
        return np.stack([np.hypot(*gap[:, :2].T), scale, turn, np.hypot(*gap[:, 7:9].T)], axis=1)

    def _class_errors(self, label: int, rows: np.ndarray, truths: int) -> dict[str, float]:
        return dict(zip(self.errors, _mean_errors(rows, truths), strict=True))

    def _by_class(self, band: str) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Each class's predictions by falling score, and the frame of each of its labels."""
        tables, classes = zip(*(frame[band] for frame in self.frames), strict=True)
        rows = np.concatenate(tables)
        rows["frame"] = frame_numbers(tables)
        truths = np.concatenate(classes)
        frames = frame_numbers(classes)
        rows = rows[_best_first(rows["score"])]
        labels = sorted({*self._names, *np.unique(truths).tolist()})
        return {label: (rows[rows["label"] == label], frames[truths == label]) for label in labels}


def with_velocity(boxes: Any) -> np.ndarray:
    """The boxes with at least nine columns. Those that they lack are NaN."""
    given = np.asarray(boxes, float)
    result = np.full((len(given), max(given.shape[-1], 9)), np.nan)
    result[:, : given.shape[-1]] = given
    return result


def _best_first(scores: np.ndarray) -> np.ndarray:
    """Of equal scores the later comes first, as in the devkit. In fp16 many are equal."""
    return np.argsort(scores, kind="stable")[::-1]


def _match_greedily(pairs: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> list[int]:
    """Best first, each prediction takes the nearest label that is still free. Returns which of `pairs` match."""
    matches = []
    taken = set()
    last_row = -1
    for pair, row, column in zip(pairs.tolist(), rows[pairs].tolist(), columns[pairs].tolist(), strict=True):
        if row != last_row and column not in taken:
            matches.append(pair)
            taken.add(column)
            last_row = row
    return matches


def _average_precision(rows: np.ndarray, weights: np.ndarray, truths: float) -> float:
    counted = weights > 0
    if not counted.any() or not truths:
        return 0.0
    weights = weights[counted]
    hits = (rows["hit"][counted].T * weights).cumsum(axis=1)
    total = weights.cumsum()
    curves = np.array([np.interp(RECALLS, each / truths, each / total, right=0) for each in hits])
    return float((curves[:, FIRST_RECALL:] - LEAST_PRECISION).clip(0).mean() / (1 - LEAST_PRECISION))


def _mean_errors(rows: np.ndarray, truths: int) -> list[float]:
    """Each error's running mean, averaged over the recalls that were reached. 1 where there is none."""
    hit = rows["hit"][:, ERROR_DISTANCE]
    if not hit.any():
        return [1.0] * rows["error"].shape[1]
    # The score at which each recall is reached, and 0 where it never is.
    scores = np.interp(RECALLS, hit.cumsum() / truths, rows["score"], right=0)[FIRST_RECALL:]
    scores = scores[scores > 0]
    matches = rows[hit]
    means = []
    for errors in matches["error"].T.astype(float):
        known = ~np.isnan(errors)
        running = np.nancumsum(errors) / np.maximum(known.cumsum(), 1)
        if len(scores) and known.any():
            means.append(float(np.interp(scores, matches["score"][::-1], running[::-1]).mean()))
        else:
            means.append(1.0)
    return means
