"""A dataset's labels, numbered as the model numbers its classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

LABELS = "labels"
IGNORED = -1


class Relabelled(Sequence[dict[str, Any]]):
    """Names are matched whatever their case. A label of a class that the model lacks is left out."""

    def __init__(self, frames: Sequence[Any], label_names: Sequence[str], classes: Sequence[str]) -> None:
        places = {name.casefold(): place for place, name in enumerate(classes)}
        self._frames = frames
        # The last entry is for the labels that are ignored already.
        self._numbers = torch.tensor([*(places.get(name.casefold(), IGNORED) for name in label_names), IGNORED])
        self.left_out = [name for name in label_names if name.casefold() not in places]
        self.matches_any = len(self.left_out) < len(label_names)

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: Any) -> Any:
        sample = self._frames[index]
        if LABELS not in sample:
            return sample
        labels = sample[LABELS]
        if not isinstance(labels, Mapping):
            return {**sample, LABELS: self._renumbered(labels)}
        classes = self._renumbered(labels["classes"])
        kept = classes != IGNORED
        return {**sample, LABELS: {**labels, "boxes": torch.as_tensor(labels["boxes"])[kept], "classes": classes[kept]}}

    def _renumbered(self, labels: Any) -> torch.Tensor:
        return self._numbers[torch.as_tensor(labels).long().clamp(min=IGNORED)]
