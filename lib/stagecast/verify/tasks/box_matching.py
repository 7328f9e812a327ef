"""Whether two backends found the same boxes, in whatever order.

Rounding reorders proposals that score about the same. A box that only one side has is a tie, and is
counted apart, if the measured score error explains it: it lies at the score threshold, at the end of
a full list, or beside a rival that took its place.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stagecast.model.stages import BoxSelection
from stagecast.verify.measurements import Detections

MATCH_DISTANCE = 0.5  # metres, for boxes that do not say which proposal they are
SMALLEST_SCORE_ERROR = 1e-6
# A network that cannot tell a heading gives a sine and a cosine near 0, and rounding turns those anywhere.
HEADING_QUANTILE = 0.95
SHIFTS = ("center", "size", "heading", "velocity", "score")


@dataclass(frozen=True)
class _Boxes:
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    proposals: np.ndarray | None
    margins: np.ndarray  # NaN where the model gives none

    @classmethod
    def of(cls, found: Detections) -> "_Boxes":
        boxes = np.array([[*box, 0, 0][:9] for box in found.boxes]).reshape(-1, 9)
        proposals = None if found.proposals is None else np.array(found.proposals, int)
        return cls(
            boxes,
            np.array(found.scores),
            np.array(found.labels, int),
            proposals,
            np.array(found.margins or [np.nan] * len(boxes)),
        )


@dataclass
class BoxAgreement:
    reference: int = 0
    matched: int = 0
    lost: int = 0
    gained: int = 0
    ties: int = 0
    shifts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(SHIFTS, 0.0))
    # Per frame, to find the worst: unexplained boxes, and the largest centre shift.
    frames: list[tuple[int, float]] = field(default_factory=list)

    def shares(self) -> dict[str, float]:
        total = max(self.reference, 1)
        return {"lost": self.lost / total, "gained": self.gained / total, "ties": self.ties / (2 * total)}


def agree(frames: Sequence[tuple[Detections, Detections]], selection: BoxSelection) -> BoxAgreement:
    result = BoxAgreement()
    paired = []
    moved: dict[str, list[float]] = {name: [] for name in SHIFTS}
    margin_error = SMALLEST_SCORE_ERROR
    for reference, test in ((_Boxes.of(first), _Boxes.of(second)) for first, second in frames):
        rows, columns = _match(reference, test)
        shifts = _shifts(reference, test, rows, columns)
        margin_error = np.nanmax(np.abs(test.margins[columns] - reference.margins[rows]), initial=margin_error)
        for name in SHIFTS:
            moved[name] += shifts[name].tolist()
        paired.append((reference, test, rows, columns, float(shifts["center"].max(initial=0))))
    for name, values in moved.items():
        result.shifts[name] = float(np.quantile(values or [0], HEADING_QUANTILE if name == "heading" else 1))

    # Each of two rivals may be off by the error, in opposite directions.
    slack = 2 * max(result.shifts["score"], SMALLEST_SCORE_ERROR), 2 * margin_error
    for reference, test, rows, columns, center in paired:
        only_reference = np.setdiff1d(np.arange(len(reference.scores)), rows)
        only_test = np.setdiff1d(np.arange(len(test.scores)), columns)
        lost, gained = _unexplained(reference, test, only_reference, only_test, selection, *slack)
        result.reference += len(reference.scores)
        result.matched += len(rows)
        result.lost += lost
        result.gained += gained
        result.ties += len(only_reference) + len(only_test) - lost - gained
        result.frames.append((lost + gained, center))
    return result


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.linalg.norm(first[:, None, :2] - second[None, :, :2], axis=2)


def _match(reference: _Boxes, test: _Boxes) -> tuple[np.ndarray, np.ndarray]:
    same_class = reference.labels[:, None] == test.labels
    if reference.proposals is not None and test.proposals is not None:
        cost = np.where(same_class & (reference.proposals[:, None] == test.proposals), 0, np.inf)
    else:
        distance = _distances(reference.boxes, test.boxes)
        cost = distance + np.abs(reference.scores[:, None] - test.scores)
        cost[~same_class | (distance > MATCH_DISTANCE)] = np.inf
    pairs: dict[int, int] = {}
    taken = set()
    candidates = np.argwhere(np.isfinite(cost))
    for row, column in candidates[np.argsort(cost[np.isfinite(cost)], kind="stable")].tolist():
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return np.array(list(pairs), int), np.array(list(pairs.values()), int)


def _shifts(reference: _Boxes, test: _Boxes, rows: np.ndarray, columns: np.ndarray) -> dict[str, np.ndarray]:
    """Metres, a share of the size, radians, metres a second, and score."""
    first, second = reference.boxes[rows], test.boxes[columns]
    gap = second - first
    return {
        "center": np.linalg.norm(gap[:, :3], axis=1),
        "size": np.abs(gap[:, 3:6]) / np.maximum(np.abs(first[:, 3:6]), 1e-3),
        "heading": np.abs((gap[:, 6] + np.pi) % (2 * np.pi) - np.pi),
        "velocity": np.linalg.norm(gap[:, 7:], axis=1),
        "score": np.abs(test.scores[columns] - reference.scores[rows]),
    }


def _unexplained(
    reference: _Boxes,
    test: _Boxes,
    lost: np.ndarray,
    gained: np.ndarray,
    selection: BoxSelection,
    slack: float,
    margin_slack: float,
) -> tuple[int, int]:
    def at_a_cut(side: _Boxes, rows: np.ndarray, other: _Boxes) -> np.ndarray:
        is_full = selection.max_boxes is not None and len(other.scores) >= selection.max_boxes
        lowest = other.scores.min() if is_full else selection.score_threshold
        return (side.scores[rows] <= lowest + slack) | (side.margins[rows] <= margin_slack)

    near = _distances(reference.boxes[lost], test.boxes[gained]) <= selection.rival_distance
    lead = reference.scores[lost, None] - test.scores[gained]
    swapped = near & (
        (np.abs(lead) <= slack) | (np.abs(reference.margins[lost, None] - test.margins[gained]) <= margin_slack)
    )
    lost_is_tie = at_a_cut(reference, lost, test) | swapped.any(axis=1)
    gained_is_tie = at_a_cut(test, gained, reference) | swapped.any(axis=0)
    # The winner of a tie suppresses weaker neighbours that the loser had left alone.
    for _ in range(2):
        lost_is_tie |= (near & (lead <= slack) & gained_is_tie).any(axis=1)
        gained_is_tie |= (near & (lead >= -slack) & lost_is_tie[:, None]).any(axis=0)
    return int((~lost_is_tie).sum()), int((~gained_is_tie).sum())
