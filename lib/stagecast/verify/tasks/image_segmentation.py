"""Image segmentation as a task: scores of the shape [images, classes, height, width]."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from stagecast.model.labels import IGNORED
from stagecast.verify.metric import Metric
from stagecast.verify.picture import Picture, Stroke, class_colour
from stagecast.verify.segmentation_metric import SegmentationMetric
from stagecast.verify.task import Predictions
from stagecast.verify.tasks.class_scores import ClassScores
from stagecast.verify.tasks.images import image_of, picture_of, with_mask

VOID = 255  # the usual mark of a pixel that is not scored
LEGEND_LENGTH = 8


class _PixelMetric(SegmentationMetric):
    def __init__(self, task: "ImageSegmentation") -> None:
        super().__init__(task.classes)
        self._task = task

    def add(self, predictions: Predictions, labels: Any) -> None:
        truth = torch.as_tensor(labels).long()
        probabilities = self._task.probabilities(predictions).movedim(-1, 1)
        if probabilities.shape[1] <= VOID:  # with more classes, 255 is one of them
            truth = truth.masked_fill(truth == VOID, -1)
        # Most networks predict at a fraction of the image's size.
        resized = functional.interpolate(probabilities, truth.shape[-2:], mode="bilinear")
        super().add({"labels": resized.argmax(dim=1)}, truth)


class ImageSegmentation(ClassScores):
    """`task: image_segmentation`, scored by mIoU. `ClassScores` has the arguments."""

    class_axis = 1

    def metric(self, predictions: Predictions, labels: Any) -> Metric | None:
        return _PixelMetric(self) if getattr(labels, "ndim", 0) in (2, 3) else None

    def draw(self, sample: Predictions, predictions: Predictions, test: Predictions | None = None) -> Picture | None:
        if (image := image_of(sample)) is None:
            return None
        labels = self.top_labels(predictions)[0].numpy()
        differs = np.asarray(labels != self.top_labels(test or predictions)[0].numpy())
        return self._draw_mask(image, labels, differs, f"{differs.sum():,} labels differ")

    def with_labels(self, picture: Picture, sample: Predictions, labels: Any) -> list[Picture]:
        if (image := image_of(sample)) is None:
            return [picture]
        mask = np.asarray(labels, dtype=np.int64).reshape(-1, *labels.shape[-2:])[0]
        if len(self.classes) <= VOID:
            mask = np.where(mask == VOID, IGNORED, mask)
        return [picture, self._draw_mask(image, mask, np.zeros(mask.shape, bool), "the frame's labels")]

    def _draw_mask(self, image: Image.Image, labels: np.ndarray, differs: np.ndarray, caption: str) -> Picture:
        picture = picture_of(with_mask(image, labels, differs))
        picture.caption = caption
        present, counts = np.unique(labels[labels != IGNORED], return_counts=True)
        commonest = present[np.argsort(-counts)][:LEGEND_LENGTH]
        for label in commonest.tolist():  # a stroke without a path only adds its name to the legend
            picture.strokes.append(Stroke(path="", colour=class_colour(label), name=str(self.class_name(label))))
        return picture
