"""Point segmentation as a task: `labels` holds one class a point."""

from typing import Any

import numpy as np
import torch

from stagecast.lidar import pictures
from stagecast.runtime.arrays import kind_of
from stagecast.verify.picture import Picture
from stagecast.verify.task import Matched, Predictions, Task


class PointSegmentation(Task):
    """`task: point_segmentation`, scored by mIoU. The model's `classes`, if it has any, name the labels."""

    @classmethod
    def recognizes(cls, sample: Predictions, predictions: Predictions) -> bool:
        points = pictures.points_of(sample)
        labels = predictions.get("labels")
        if not len(points) or not isinstance(labels, torch.Tensor):
            return False
        return labels.shape == points.shape[:1] and kind_of(labels.dtype) == "integer"

    def match(self, sample: Predictions, reference: Predictions, test: Predictions) -> Matched:
        is_comparable = "labels" in test and test["labels"].shape == reference["labels"].shape
        flips = int((reference["labels"] != test["labels"]).sum()) if is_comparable else 0
        return Matched(reference, test, badness=flips)

    def draw(self, sample: Predictions, predictions: Predictions, test: Predictions | None = None) -> Picture | None:
        if not self.recognizes(sample, predictions):
            return None
        labels = predictions["labels"].numpy()
        differs = np.zeros(labels.shape, bool) if test is None else labels != test["labels"].numpy()
        picture = pictures.draw_classes(pictures.points_of(sample), labels, differs, self.class_name)
        picture.caption = f"{differs.sum():,} labels differ"
        return picture

    def with_labels(self, picture: Picture, sample: Predictions, labels: Any) -> list[Picture]:
        labelled = self.draw(sample, {"labels": torch.as_tensor(labels)})
        if labelled is None:
            return [picture]
        labelled.caption = "the frame's labels"
        return [picture, labelled]
