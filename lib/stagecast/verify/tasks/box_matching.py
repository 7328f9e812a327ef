"""Whether two backends found the same boxes, in whatever order.

Rounding reorders proposals that score about the same. A box that only one side has is a tie, and is
counted apart, if the measured score error explains it: it lies at the score threshold, at the end of
a full list, or beside a rival that took its place. Otherwise it is lost, if only the reference has it, or gained.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from stagecast.model.stages import BoxSelection
from stagecast.runtime.arrays import to_numpy

SMALLEST_SCORE_ERROR = 1e-6


@dataclass(frozen=True)
class Boxes:
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    proposals: np.ndarray | None  # which of the model's candidates each box is
    margins: np.ndarray  # each proposal's lead over the model's cut; NaN where the model does not say

    @classmethod
    def of(cls, predictions: Mapping[str, Any]) -> "Boxes":
        scores = to_numpy(predictions["scores"], float)
        boxes = to_numpy(predictions["boxes"], float)
        labels = to_numpy(predictions["labels"], int)
        proposals = to_numpy(predictions["proposals"], int) if "proposals" in predictions else None
        margins = to_numpy(predictions["margins"], float) if "margins" in predictions else np.full(len(scores), np.nan)
        return cls(boxes, scores, labels, proposals, margins)

    @property
    def are_finite(self) -> bool:
        return bool(np.isfinite(self.boxes).all() and np.isfinite(self.scores).all())


class Geometry(Protocol):
    match_distance: float  # for boxes that do not say which proposal they are

    def distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """From each of the first boxes to each of the second."""

    def shifts(self, first: np.ndarray, second: np.ndarray) -> dict[str, np.ndarray]:
        """How far each box moved, by the name of the gate that limits it. One name must be `center`."""


class Pairing(NamedTuple):
    """One frame's boxes. Row `rows[i]` of the reference is row `columns[i]` of the test, the nearest pair first."""

    reference: Boxes
    test: Boxes
    rows: np.ndarray
    columns: np.ndarray


@dataclass
class BoxAgreement:
    """Counts of boxes over all frames, and by gate how far each matched box moved."""

    reference: int = 0
    test: int = 0
    matched: int = 0
    lost: int = 0
    gained: int = 0
    ties: int = 0
    shifts: dict[str, np.ndarray] = field(default_factory=dict)

    def shares(self) -> dict[str, float]:
        total = max(self.reference, 1)
        return {"lost": self.lost / total, "gained": self.gained / total, "ties": self.ties / (2 * total)}


def pair_up(reference: Boxes, test: Boxes, geometry: Geometry) -> Pairing:
    """Match boxes of one class: by `proposals` if both sides have them, and otherwise greedily, the nearest first."""
    same_class = reference.labels[:, None] == test.labels
    if reference.proposals is not None and test.proposals is not None:
        cost = np.where(same_class & (reference.proposals[:, None] == test.proposals), 0, np.inf)
    else:
        distance = geometry.distances(reference.boxes, test.boxes)
        cost = distance + np.abs(reference.scores[:, None] - test.scores)
        cost[~same_class | (distance > geometry.match_distance)] = np.inf
    pairs: dict[int, int] = {}
    taken = set()
    is_possible = np.isfinite(cost)
    cheapest_first = np.argwhere(is_possible)[np.argsort(cost[is_possible], kind="stable")]
    for row, column in cheapest_first.tolist():
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return Pairing(reference, test, np.array(list(pairs), int), np.array(list(pairs.values()), int))


def agree(frames: Sequence[Pairing], selection: BoxSelection, geometry: Geometry) -> BoxAgreement:
    moved: dict[str, list[np.ndarray]] = defaultdict(list)
    margin_error = SMALLEST_SCORE_ERROR
    for reference, test, rows, columns in frames:
        for name, shifts in geometry.shifts(reference.boxes[rows], test.boxes[columns]).items():
            moved[name].append(shifts)
        moved["score"].append(np.abs(test.scores[columns] - reference.scores[rows]))
        margin_error = np.nanmax(np.abs(test.margins[columns] - reference.margins[rows]), initial=margin_error)
    result = BoxAgreement(shifts={name: np.concatenate(parts) for name, parts in moved.items()})

    # Each of two rivals may be off by the error, in opposite directions.
    score_slack = 2 * float(np.max(result.shifts.get("score", []), initial=SMALLEST_SCORE_ERROR))
    margin_slack = 2 * margin_error
    for reference, test, rows, columns in frames:
        only_reference = np.setdiff1d(np.arange(len(reference.scores)), rows)
        only_test = np.setdiff1d(np.arange(len(test.scores)), columns)
        near = geometry.distances(reference.boxes[only_reference], test.boxes[only_test]) <= selection.rival_distance
        lost, gained = _unexplained(
            reference, test, only_reference, only_test, near, selection, score_slack, margin_slack
        )
        result.reference += len(reference.scores)
        result.test += len(test.scores)
        result.matched += len(rows)
        result.lost += lost
        result.gained += gained
        result.ties += len(only_reference) + len(only_test) - lost - gained
    return result


def _unexplained(
    reference: Boxes,
    test: Boxes,
    lost: np.ndarray,
    gained: np.ndarray,
    near: np.ndarray,
    selection: BoxSelection,
    score_slack: float,
    margin_slack: float,
) -> tuple[int, int]:
    """How many of the `lost` rows of the reference, and of the `gained` rows of the test, are no ties.

    `near` is [lost, gained], and says which two are close enough to be rivals.
    """

    def at_a_cut(side: Boxes, rows: np.ndarray, other: Boxes) -> np.ndarray:
        is_full = selection.max_boxes is not None and len(other.scores) >= selection.max_boxes
        lowest = other.scores.min() if is_full else selection.score_threshold
        return (side.scores[rows] <= lowest + score_slack) | (side.margins[rows] <= margin_slack)

    lead = reference.scores[lost, None] - test.scores[gained]
    same_score = np.abs(lead) <= score_slack
    same_margin = np.abs(reference.margins[lost, None] - test.margins[gained]) <= margin_slack
    swapped = near & (same_score | same_margin)
    lost_is_tie = at_a_cut(reference, lost, test) | swapped.any(axis=1)
    gained_is_tie = at_a_cut(test, gained, reference) | swapped.any(axis=0)
    # The winner of a tie suppresses weaker neighbours that the loser had left alone.
    for _ in range(2):
        lost_is_tie |= (near & (lead <= score_slack) & gained_is_tie).any(axis=1)
        gained_is_tie |= (near & (lead >= -score_slack) & lost_is_tie[:, None]).any(axis=0)
    return int((~lost_is_tie).sum()), int((~gained_is_tie).sum())
