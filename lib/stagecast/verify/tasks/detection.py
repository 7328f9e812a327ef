"""What 2D and 3D detection share: boxes in no order, each with a score and a class."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stagecast.errors import ConfigError, DataError, choices
from stagecast.model.stages import BoxSelection
from stagecast.runtime.arrays import is_array
from stagecast.verify.limits import TIES
from stagecast.verify.measurements import REFERENCE_IS_NAN, Figure, Gate
from stagecast.verify.metric import Metric
from stagecast.verify.picture import GREEN, Picture, Stroke
from stagecast.verify.task import Matched, Predictions, Task
from stagecast.verify.tasks.box_matching import BoxAgreement, Boxes, Pairing, agree, pair_up

BOX_KEYS = ("boxes", "scores", "labels")
MATCHING_KEYS = ("proposals", "margins")  # they help to match boxes, and a side may lack them
# A two-stage detector is held to the gates on this share of its matched boxes. The rest may come from rival proposals.
SAME_PROPOSAL_SHARE = 0.95
BOX_GATES = (
    Gate(name="lost", limit=0.025, quantized_limit=0.05),
    Gate(name="gained", limit=0.025, quantized_limit=0.05),
    TIES,
    Gate(name="center", limit=0.1, quantized_limit=0.3),
    Gate(name="size", limit=0.1, quantized_limit=0.25),
    Gate(name="score", limit=0.04, quantized_limit=0.2),
)


class Detection(Task, ABC):
    """A subclass gives the geometry (see `box_matching.Geometry`), the metric and the drawing."""

    widths: tuple[int, ...]  # how many columns a box may have
    match_distance: float
    quantiles: Mapping[str, float] = {}  # by gate, the quantile of the shifts that it limits, if not the largest

    def __init__(self, model: object = None, names: Mapping[str, str] | None = None) -> None:
        super().__init__(model)
        self._names = dict(names or {})
        for key in self._names:
            if key not in BOX_KEYS:
                raise ConfigError(f"task.args.names: unknown key '{key}'. {choices(key, BOX_KEYS)}")
        self.selection: BoxSelection = getattr(model, "box_selection", BoxSelection())

    @abstractmethod
    def distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def shifts(self, first: np.ndarray, second: np.ndarray) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def box_metric(self) -> Metric: ...

    @abstractmethod
    def draw_boxes(self, sample: Predictions, boxes: np.ndarray, test: np.ndarray | None) -> Picture | None:
        """Without `test`, the last stroke must be the outlines of `boxes`, since `with_labels` takes it."""

    def decode(self, predictions: Predictions) -> Predictions:
        """The entries `boxes`, `scores` and `labels`."""
        return self._renamed(predictions)

    def _renamed(self, predictions: Predictions) -> Predictions:
        renamed = dict(predictions)
        for key, models_name in self._names.items():
            if models_name in predictions:
                renamed[key] = renamed.pop(models_name)
        return renamed

    @classmethod
    def recognizes(cls, sample: Predictions, predictions: Predictions) -> bool:
        return cls._are_boxes(predictions)

    @classmethod
    def _are_boxes(cls, predictions: Predictions) -> bool:
        if not all(is_array(predictions.get(key)) for key in BOX_KEYS):
            return False
        boxes, scores, labels = (predictions[key] for key in BOX_KEYS)
        return boxes.ndim == 2 and boxes.shape[1] in cls.widths and scores.shape == labels.shape == boxes.shape[:1]

    def match(self, sample: Predictions, reference: Predictions, test: Predictions) -> Matched:
        reference, test = self._renamed(reference), self._renamed(test)
        reference_boxes, test_boxes = self.decode(reference), self.decode(test)
        if fault := self._fault(reference_boxes, test_boxes):
            return Matched({}, {}, faults={"boxes": fault})
        pairing = pair_up(Boxes.of(reference_boxes), Boxes.of(test_boxes), self)

        # Any other prediction with a row for each box is compared on the matched rows.
        reference_rest, test_rest = _without_boxes(reference), _without_boxes(test)
        compared = math.ceil(self._gated_share * len(pairing.rows))
        for name in reference_rest.keys() & test_rest.keys():
            if _has_a_row_per_box(reference, name) and _has_a_row_per_box(test, name):
                reference_rest[name] = reference[name][pairing.rows[:compared]]
                test_rest[name] = test[name][pairing.columns[:compared]]

        result = self.agreement([pairing])
        # The shift counts for less than one box, so it only orders frames that lost and gained equally many.
        badness = result.lost + result.gained + np.tanh(result.shifts["center"].max(initial=0))
        return Matched(reference_rest, test_rest, kept=pairing, badness=float(badness))

    def agreement(self, pairings: Sequence[Pairing]) -> BoxAgreement:
        return agree(pairings, self.selection, self)

    def figures(self, kept: Sequence[Pairing]) -> list[Figure]:
        if not kept:
            return []
        gates = {gate.name: gate for gate in self.gates}
        result = self.agreement(kept)
        if result.reference == result.test == 0:
            detail = "neither side found a box, which proves nothing"
            return [Figure(name="boxes", gate=gates["lost"], observed=None, detail=detail)]
        figures = []
        for name, share in result.shares().items():
            detail = f"{getattr(result, name)} for {result.reference} boxes"
            if share and self.selection == BoxSelection():
                detail += "; none counts as a tie, since the model has no `box_selection` that says where its cuts are"
            figures.append(Figure(name=f"boxes.{name}", gate=gates[name], observed=share, detail=detail))
        for name, shifts in result.shifts.items():
            quantile = self.quantiles.get(name, self._gated_share)
            observed = np.quantile(shifts, quantile) if len(shifts) else 0
            figures.append(Figure(name=f"boxes.{name}", gate=gates[name], observed=observed))
        return figures

    def metric(self, predictions: Predictions, labels: Any) -> Metric | None:
        are_boxes = isinstance(labels, Mapping) and {"boxes", "classes"} <= labels.keys()
        return self.box_metric() if are_boxes else None

    def draw(self, sample: Predictions, predictions: Predictions, test: Predictions | None = None) -> Picture | None:
        found = Boxes.of(self.decode(predictions))
        if test is None:
            return self.draw_boxes(sample, found.boxes, None)
        pairing = pair_up(found, Boxes.of(self.decode(test)), self)
        if picture := self.draw_boxes(sample, found.boxes, pairing.test.boxes):
            result = self.agreement([pairing])
            shift = result.shifts["center"].max(initial=0)
            picture.caption = f"{result.lost + result.gained} boxes lost or gained, centres within {shift:.3f}"
        return picture

    def with_labels(self, picture: Picture, sample: Predictions, labels: Any) -> list[Picture]:
        boxes = np.asarray(labels["boxes"], dtype=float)
        if len(boxes) and (labelled := self.draw_boxes(sample, boxes, None)):
            picture.strokes.append(Stroke(path=labelled.strokes[-1].path, colour=GREEN, name="labels"))
        return [picture]

    def listing(self, predictions: Predictions) -> list[dict[str, Any]]:
        found = Boxes.of(self.decode(predictions))
        if not found.are_finite:
            raise DataError("a box or a score is not finite.")
        rows = zip(found.labels.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
        return [{"class": self.class_name(label), "score": score, "box": box} for label, score, box in rows]

    @property
    def _gated_share(self) -> float:
        return SAME_PROPOSAL_SHARE if self.selection.two_stage else 1

    def _fault(self, reference: Predictions, test: Predictions) -> str | None:
        for side, predictions in (("the reference", reference), ("the backend", test)):
            if not self._are_boxes(predictions):
                columns = " or ".join(map(str, self.widths))
                return (
                    f"{side} does not give boxes [N, {columns}], scores [N] and labels [N]. "
                    f"It gives {', '.join(predictions)}, and task.args.names can say which is which"
                )
        if not Boxes.of(reference).are_finite:
            return REFERENCE_IS_NAN
        if not Boxes.of(test).are_finite:
            return "a box or a score is NaN or infinite"
        if reference["boxes"].shape[1] != test["boxes"].shape[1]:
            return "the boxes' columns differ"
        return None


def _without_boxes(predictions: Predictions) -> dict[str, Any]:
    return {name: value for name, value in predictions.items() if name not in (*BOX_KEYS, *MATCHING_KEYS)}


def _has_a_row_per_box(predictions: Predictions, name: str) -> bool:
    shape = getattr(predictions[name], "shape", ())
    return "scores" in predictions and shape[:1] == predictions["scores"].shape
