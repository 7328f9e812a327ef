"""2D detection as a task. A box is left, top, right, bottom."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stagecast.model.coco import IMAGE_SIZE
from stagecast.verify.picture import BLUE, ORANGE, Picture, Stroke, Text, class_colour
from stagecast.verify.task import Matched, Predictions
from stagecast.verify.tasks.box_matching import Boxes
from stagecast.verify.tasks.coco_metric import CocoMetric, overlaps
from stagecast.verify.tasks.detection import BOX_GATES, BOX_KEYS, Detection
from stagecast.verify.tasks.images import image_of, picture_of

# DETR gives a box for every query, also for those that see no object. Boxes below this score are left out.
QUERY_THRESHOLD = 0.3
# A side counts as at least this share of the frame's largest coordinate: one pixel is a tenth of a distant box.
SMALL_BOX = 0.05
MOST_NAMED = 10  # in a picture; more names would hide the boxes


def _query_scores(predictions: Mapping[str, Any]) -> str | None:
    """The name of the entry with each query's class scores, if these are DETR's predictions for one image."""
    boxes = predictions.get("pred_boxes")
    if not isinstance(boxes, torch.Tensor) or boxes.ndim != 3 or boxes.shape[::2] != (1, 4):
        return None
    return next((key for key in ("logits", "probabilities") if key in predictions), None)


class _ImageMetric(CocoMetric):
    """Labels that carry their image's size are in its pixels, so the predictions are scaled to match."""

    def add(self, predictions: Predictions, labels: Mapping[str, Any]) -> None:
        if IMAGE_SIZE in labels:
            found = self._decode(predictions)
            predictions = {key: found[key] for key in BOX_KEYS}
            predictions["boxes"] = in_pixels(np.asarray(found["boxes"]), labels[IMAGE_SIZE].tolist())
        super().add(predictions, labels)


class Detection2D(Detection):
    """`task: detection2d`, scored by COCO's mAP.

    It reads `boxes`, `scores` and `labels`, or DETR's `pred_boxes` with `logits` or `probabilities`, whose last class
    means no object.

    Args:
        model: Its `classes` name the labels, and its `box_selection` says which differences are ties. It may have
            neither.
        names: The model's own names for any of `boxes`, `scores` and `labels`.
    """

    widths = (4,)
    match_distance = 0.5  # one minus the intersection over union
    gates = BOX_GATES

    @classmethod
    def recognizes(cls, sample: Predictions, predictions: Predictions) -> bool:
        return cls._are_boxes(predictions) or _query_scores(predictions) is not None

    def match(self, sample: Predictions, reference: Predictions, test: Predictions) -> Matched:
        are_queries = _query_scores(reference) and _query_scores(test)
        if not are_queries or reference["pred_boxes"].shape != test["pred_boxes"].shape:
            return super().match(sample, reference, test)
        # A query that is above the threshold on either side is compared on both. That says more than "lost" would.
        queries = torch.cat([self.decode(side)["proposals"].cpu() for side in (reference, test)]).unique()
        matched = super().match(sample, self.decode(reference, queries), self.decode(test, queries))
        return replace(matched, reference=reference, test=test)

    def decode(self, predictions: Predictions, queries: torch.Tensor | None = None) -> Predictions:
        """DETR's predictions as boxes: those of `queries` or, by default, those above the threshold."""
        key = _query_scores(predictions)
        if key is None:
            return super().decode(predictions)
        # A query whose two best classes change places is lost in one and gained in the other. That is a tie too.
        self.selection = replace(
            self.selection,
            score_threshold=self.selection.score_threshold or QUERY_THRESHOLD,
            rival_distance=self.selection.rival_distance or self.match_distance,
        )
        probabilities = predictions[key][0].float()
        if key == "logits":
            probabilities = probabilities.softmax(dim=1)
        scores, labels = probabilities[:, :-1].max(dim=1)
        centers, sizes = predictions["pred_boxes"][0].float().chunk(2, dim=1)
        if queries is None:
            is_low = scores <= self.selection.score_threshold  # false for NaN, which stays, to be reported
            queries = (~is_low).nonzero()[:, 0]
        boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=1)
        return {"boxes": boxes[queries], "scores": scores[queries], "labels": labels[queries], "proposals": queries}

    def distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        least = _least_side(first)  # a box of no area overlaps nothing, not even itself
        return 1 - overlaps(_widened(first, least), _widened(second, least))

    def shifts(self, first: np.ndarray, second: np.ndarray) -> dict[str, np.ndarray]:
        """As shares of the reference box's width and height."""
        sides = first[:, 2:] - first[:, :2]
        sizes = np.maximum(sides, _least_side(first))
        gap = second - first
        center_shift = (gap[:, :2] + gap[:, 2:]) / 2
        size_shift = gap[:, 2:] - gap[:, :2]
        center_share = np.abs(center_shift) / sizes
        size_share = np.abs(size_shift) / sizes
        return {"center": center_share.max(axis=1), "size": size_share.max(axis=1)}

    def box_metric(self) -> CocoMetric:
        return _ImageMetric(self.classes, self.decode)

    def draw(self, sample: Predictions, predictions: Predictions, test: Predictions | None = None) -> Picture | None:
        if picture := super().draw(sample, predictions, test):
            found = Boxes.of(self.decode(predictions))
            corners = in_pixels(found.boxes, (picture.width, picture.height))[:, :2].clip(0).round(1)
            best_first = np.argsort(-found.scores)[:MOST_NAMED]
            for place in best_first[::-1]:  # the best is drawn last, on top
                left, top = corners[place]
                label = int(found.labels[place])
                words = f"{self.class_name(label)} {found.scores[place]:.0%}"
                picture.texts.append(Text(words=words, left=left, top=top, colour=class_colour(label)))
        return picture

    def with_labels(self, picture: Picture, sample: Predictions, labels: Any) -> list[Picture]:
        if IMAGE_SIZE in labels:  # the model may have been given the image at another size
            width_and_height = np.tile(labels[IMAGE_SIZE].tolist(), 2)
            labels = {"boxes": np.asarray(labels["boxes"]).reshape(-1, 4) / width_and_height}
        return super().with_labels(picture, sample, labels)

    def draw_boxes(self, sample: Predictions, boxes: np.ndarray, test: np.ndarray | None) -> Picture | None:
        if (image := image_of(sample)) is None:
            return None
        picture = picture_of(image)
        picture.strokes = [Stroke(path=_outlines(in_pixels(boxes, image.size)), colour=BLUE, width=3)]
        if test is not None:
            picture.strokes[0].name = "reference"
            picture.strokes.append(Stroke(path=_outlines(in_pixels(test, image.size)), colour=ORANGE, name="backend"))
        return picture


def _least_side(boxes: np.ndarray) -> float:
    return max(SMALL_BOX * boxes.max(initial=0), 1e-9)


def _widened(boxes: np.ndarray, least: float) -> np.ndarray:
    sides = boxes[:, 2:] - boxes[:, :2]
    missing = np.maximum(least - sides, 0)
    margins = np.hstack([-missing, missing])
    return boxes + margins / 2


def in_pixels(boxes: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Scale boxes to an image's `size`, if they are shares of it. They are taken to be if no coordinate reaches 2."""
    return boxes * np.tile(size, 2) if boxes.max(initial=0) < 2 else boxes


def _outlines(boxes: np.ndarray) -> str:
    return "".join(f"M{left:.1f} {top:.1f}H{right:.1f}V{bottom:.1f}H{left:.1f}Z" for left, top, right, bottom in boxes)
