"""What classifying an image and classifying its pixels share: scores with one channel a class."""

import torch

from stagecast.errors import ConfigError, choices
from stagecast.verify.task import Matched, Predictions, Task

USUAL_NAMES = ("logits", "probabilities", "scores", "out", "output")
TOP_LABELS = "top-1 labels"
# Two classes whose probabilities are this close, as a share of the larger, are tied.
TIE_SHARE = 0.05


class ClassScores(Task):
    """A task whose predictions hold logits or probabilities.

    Args:
        model: Its `classes`, if it has any, name the labels.
        output: The prediction with the scores. It is needed unless that has one of `USUAL_NAMES`, or is the only one.

    Raises:
        ConfigError: When a frame is compared or scored, if there is no such prediction.
    """

    class_axis: int

    def __init__(self, model: object = None, output: str | None = None) -> None:
        super().__init__(model)
        self._output = output

    def probabilities(self, predictions: Predictions) -> torch.Tensor:
        """With the classes on the last axis."""
        scores = predictions[self._name(predictions)].float().movedim(self.class_axis, -1)
        are_probabilities = (scores >= 0).all() and ((scores.sum(dim=-1) - 1).abs() < 0.02).all()
        return scores if are_probabilities else scores.softmax(dim=-1)

    def top_labels(self, predictions: Predictions) -> torch.Tensor:
        return self.probabilities(predictions).argmax(dim=-1)

    def match(self, sample: Predictions, reference: Predictions, test: Predictions) -> Matched:
        name = self._name(reference)
        if getattr(test.get(name), "shape", None) != reference[name].shape:
            return Matched(reference, test)
        expected, found = self.probabilities(reference), self.probabilities(test)
        best, labels = expected.max(dim=-1)
        chosen = found.argmax(dim=-1)
        # The backend's label counts as the reference's where the reference itself finds it nearly as likely.
        is_tied = expected.gather(-1, chosen[..., None])[..., 0] >= (1 - TIE_SHARE) * best
        chosen = torch.where(is_tied, labels, chosen)
        shift = float((found - expected).abs().nan_to_num().max()) if expected.numel() else 0.0
        badness = int((chosen != labels).sum()) + shift
        return Matched({**reference, TOP_LABELS: labels}, {**test, TOP_LABELS: chosen}, shift, badness)

    def _name(self, predictions: Predictions) -> str:
        if self._output:
            wanted = [self._output]
        elif len(predictions) == 1:
            wanted = [*USUAL_NAMES, *predictions]
        else:
            wanted = list(USUAL_NAMES)
        for name in wanted:
            if name in predictions:
                return name
        raise ConfigError(f"task: set args.output to the prediction with the scores. {choices(wanted[0], predictions)}")
