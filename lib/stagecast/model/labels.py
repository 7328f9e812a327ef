"""A dataset's labels, numbered as the model numbers its classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stagecast.model.frames import Frame, View
from stagecast.model.stages import InferredNames

LABELS = "labels"
IGNORED = -1


def is_matched_by_name(label_names: Sequence[str], classes: Sequence[str]) -> bool:
    """Whether a dataset's labels are renumbered by their names, or their numbers are taken as they are."""
    if not isinstance(classes, InferredNames):
        return bool(classes)
    # The same classes may be spelled otherwise: ImageNet's folder n01440764 is a model's "tench, Tinca tinca".
    known = {name.casefold() for name in classes}
    return all(name.casefold() in known for name in label_names if name)


class Relabelled(View):
    """Names are matched whatever their case. A label of a class that the model lacks is left out."""

    def __init__(self, frames: Sequence[Any], label_names: Sequence[str], classes: Sequence[str]) -> None:
        super().__init__(frames)
        places = {name.casefold(): place for place, name in enumerate(classes)}
        numbers = [places.get(name.casefold(), IGNORED) for name in label_names]
        # A label that is IGNORED already is -1, and so picks the extra entry at the end.
        self._numbers = torch.tensor([*numbers, IGNORED])
        self.left_out = [name for name in label_names if name and name.casefold() not in places]
        self.matches_any = any(name.casefold() in places for name in label_names)

    def frame(self, index: int) -> Frame:
        sample = self.frames[index]
        if LABELS not in sample:
            return sample
        labels = sample[LABELS]
        if not isinstance(labels, Mapping):
            return {**sample, LABELS: self._renumbered(labels)}
        classes = self._renumbered(labels["classes"])
        kept = classes != IGNORED
        boxes = torch.as_tensor(labels["boxes"])
        return {**sample, LABELS: {**labels, "boxes": boxes[kept], "classes": classes[kept]}}

    def _renumbered(self, labels: Any) -> torch.Tensor:
        return self._numbers[torch.as_tensor(labels).long().clamp(min=IGNORED)]
