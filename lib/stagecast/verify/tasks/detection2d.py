"""2D detection as a task. A box is left, top, right, bottom."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stagecast.verify.picture import BLUE, ORANGE, Picture, Stroke
from stagecast.verify.task import Predictions
from stagecast.verify.tasks.coco_metric import CocoMetric, overlaps
from stagecast.verify.tasks.detection import BOX_GATES, Detection
from stagecast.verify.tasks.images import image_of, picture_of

# Without suppression, a query that sees no object still has a box.
QUERY_THRESHOLD = 0.3


def _query_scores(predictions: Mapping[str, Any]) -> str | None:
    """The entry with each query's classes, if the predictions are DETR's, for one image."""
    boxes = predictions.get("pred_boxes")
    if not isinstance(boxes, torch.Tensor) or boxes.ndim != 3 or boxes.shape[::2] != (1, 4):
        return None
    return next((key for key in ("logits", "probabilities") if key in predictions), None)


class Detection2D(Detection):
    """It also reads DETR's queries: `logits` or `probabilities`, the last for no object, and `pred_boxes`."""

    widths = (4,)
    match_distance = 0.5  # one minus the intersection over union
    gates = BOX_GATES

    @classmethod
    def recognizes(cls, sample: Predictions, predictions: Predictions) -> bool:
        return cls._are_boxes(predictions) or _query_scores(predictions) is not None

    def decode(self, predictions: Predictions) -> Predictions:
        key = _query_scores(predictions)
        if key is None:
            return predictions
        self.selection = replace(self.selection, score_threshold=self.selection.score_threshold or QUERY_THRESHOLD)
        shares = predictions[key][0].float()
        scores, labels = (shares.softmax(dim=1) if key == "logits" else shares)[:, :-1].max(dim=1)
        centers, sizes = predictions["pred_boxes"][0].float().chunk(2, dim=1)
        # A NaN is kept, so that it is found.
        kept = (~(scores <= self.selection.score_threshold)).nonzero()[:, 0]
        boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=1)
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept], "proposals": kept}

    def distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return 1 - overlaps(first, second)

    def shifts(self, first: np.ndarray, second: np.ndarray) -> dict[str, np.ndarray]:
        """As shares of the reference box's width and height."""
        sizes, gap = np.maximum(first[:, 2:] - first[:, :2], 1e-30), second - first
        return {
            "center": (np.abs(gap[:, :2] + gap[:, 2:]) / 2 / sizes).max(axis=1),
            "size": (np.abs(gap[:, 2:] - gap[:, :2]) / sizes).max(axis=1),
        }

    def box_metric(self) -> CocoMetric:
        return CocoMetric(self.classes, self.decode)

    def draw_boxes(self, sample: Predictions, boxes: np.ndarray, test: np.ndarray | None) -> Picture | None:
        if (image := image_of(sample)) is None:
            return None
        are_shares = boxes.max(initial=0) < 2
        scale = np.tile(image.size, 2) if are_shares else np.ones(4)
        picture = picture_of(image)
        picture.strokes = [Stroke(path=_outlines(boxes * scale), colour=BLUE, width=3)]
        if test is not None:
            picture.strokes[0].name = "reference"
            picture.strokes.append(Stroke(path=_outlines(test * scale), colour=ORANGE, name="backend"))
        return picture


def _outlines(boxes: np.ndarray) -> str:
    return "".join(f"M{left:.1f} {top:.1f}H{right:.1f}V{bottom:.1f}H{left:.1f}Z" for left, top, right, bottom in boxes)
