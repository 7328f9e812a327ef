"""Point segmentation as a task: `labels` holds one class a point."""

import torch

from stagecast.lidar import pictures
from stagecast.runtime.arrays import kind_of
from stagecast.verify.picture import Picture
from stagecast.verify.task import Matched, Predictions, Task


class PointSegmentation(Task):
    @classmethod
    def recognizes(cls, sample: Predictions, predictions: Predictions) -> bool:
        points, labels = pictures.points_of(sample), predictions.get("labels")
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
        differs = labels != (labels if test is None else test["labels"].numpy())
        picture = pictures.draw_classes(pictures.points_of(sample), labels, differs, self.class_name)
        picture.caption = f"{differs.sum():,} labels differ"
        return picture
