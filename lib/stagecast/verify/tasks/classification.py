"""Classification as a task: scores whose last axis holds the classes."""

from collections.abc import Sequence
from typing import Any

import torch

from stagecast.verify.measurements import Figure, Gate
from stagecast.verify.metric import MeanMetric, Metric
from stagecast.verify.picture import GREEN, Picture, Text
from stagecast.verify.task import Predictions
from stagecast.verify.tasks.class_scores import ClassScores
from stagecast.verify.tasks.images import image_of, picture_of

SCORE = Gate(name="score", limit=0.04, quantized_limit=0.2)


class Classification(ClassScores):
    """`task: classification`, scored by top-1 accuracy. `ClassScores` has the arguments."""

    class_axis = -1
    gates = (SCORE,)

    def figures(self, kept: Sequence[float]) -> list[Figure]:
        if not kept:
            return []
        detail = "the largest change of a probability"
        return [Figure(name="probabilities.score", gate=SCORE, observed=max(kept), detail=detail)]

    def metric(self, predictions: Predictions, labels: Any) -> Metric | None:
        if not isinstance(labels, int) and not hasattr(labels, "shape"):
            return None
        fits = torch.as_tensor(labels).numel() == self.top_labels(predictions).numel()
        return MeanMetric(self.accuracy) if fits else None

    def accuracy(self, predictions: Predictions, labels: Any) -> float:
        """Negative labels are ignored, and a frame with no other counts as right."""
        truth = torch.as_tensor(labels).flatten()
        is_right = self.top_labels(predictions).flatten() == truth
        return float(is_right[truth >= 0].float().mean().nan_to_num(1))

    def draw(self, sample: Predictions, predictions: Predictions, test: Predictions | None = None) -> Picture | None:
        if (image := image_of(sample)) is None:
            return None
        picture = picture_of(image)
        picture.caption = " against ".join(self._best(side) for side in (test, predictions) if side)
        picture.texts = [Text(words=self._best(predictions), left=0, top=0, colour="white")]
        return picture

    def with_labels(self, picture: Picture, sample: Predictions, labels: Any) -> list[Picture]:
        label = int(torch.as_tensor(labels).flatten()[0])
        if label >= 0:
            words = f"label: {self.class_name(label)}"
            picture.texts.append(Text(words=words, left=0, top=picture.width / 30, colour=GREEN))
        return [picture]

    def _best(self, predictions: Predictions) -> str:
        """The first image's likeliest class, with its probability."""
        probabilities = self.probabilities(predictions)
        probability, label = probabilities.reshape(-1, probabilities.shape[-1])[0].max(dim=0)
        return f"{self.class_name(int(label))} {probability:.1%}"
