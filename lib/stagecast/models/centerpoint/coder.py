"""Between boxes and head maps, in eager PyTorch: the definition of decoding, and the loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from stagecast.lidar.boxes import CLASS_SPACING, circle_nms
from stagecast.models.centerpoint.head import HeadMaps
from stagecast.models.losses import BOX_LOSS_WEIGHT, box_loss, encode_labels, focal_loss

Boxes = dict[str, torch.Tensor]


@dataclass(frozen=True)
class BoxCoder:
    origin: tuple[float, float]
    cell_size: tuple[float, float]  # of the head's maps, in metres
    score_threshold: float
    proposals_per_class: int
    nms_radius: float  # 0 turns suppression off
    max_boxes: int
    nms_per_class: bool = False

    def decode(self, maps: HeadMaps) -> Boxes:
        """One frame's `boxes`, `scores` and `labels`, best first; `proposals` is each one's heatmap index."""
        return self.select(self.candidates(maps))

    def select(self, candidates: Boxes) -> Boxes:
        keep = candidates["scores"] > self.score_threshold
        if self.nms_radius:
            x, y = candidates["boxes"][:, :2].t()
            if self.nms_per_class:
                x = x + candidates["labels"] * CLASS_SPACING
            keep &= circle_nms(torch.stack([x, y], dim=1), self.nms_radius)
        rows = keep.nonzero()[: self.max_boxes, 0]
        return {name: values[rows] for name, values in candidates.items()}

    def candidates(self, maps: HeadMaps) -> Boxes:
        """The best local maxima of each class, sorted by falling score."""
        logits = maps.heatmap[0].float()
        _, height, width = logits.shape
        peaks = logits.masked_fill(logits < functional.max_pool2d(logits, 3, 1, 1), -torch.inf)
        best, cells = peaks.flatten(1).topk(min(self.proposals_per_class, height * width))
        ranked, order = best.flatten().sort(descending=True, stable=True)
        labels = order // cells.shape[1]
        return self.boxes_at(maps, ranked, labels, cells.flatten()[order])

    def boxes_at(self, maps: HeadMaps, logits: torch.Tensor, labels: torch.Tensor, cells: torch.Tensor) -> Boxes:
        height, width = maps.heatmap.shape[2:]
        x, y = cells % width, cells // width
        values = torch.cat(maps[1:], dim=1)[0, :, y, x].float()  # the channels of reg, height, dim, rot and vel
        boxes = [
            (x + values[0]) * self.cell_size[0] + self.origin[0],
            (y + values[1]) * self.cell_size[1] + self.origin[1],
            values[2],
            *values[3:6].exp(),
            torch.atan2(values[6], values[7]),
            *values[8:],
        ]
        return {
            "boxes": torch.stack(boxes, dim=1),
            "scores": logits.sigmoid(),
            "labels": labels,
            "proposals": labels * (height * width) + cells,
        }

    def loss(self, maps: HeadMaps, labels: Sequence[Mapping[str, torch.Tensor]]) -> torch.Tensor:
        regressions = torch.cat(maps[1:], dim=1)
        heatmaps, predicted, targets = [], [], []
        for regression, frame in zip(regressions, labels, strict=True):
            heatmap, _, target = encode_labels(frame, self.origin, self.cell_size, maps.heatmap)
            cells = target[:, :2].long()
            target[:, :2] -= cells
            heatmaps.append(heatmap)
            predicted.append(regression[:, cells[:, 1], cells[:, 0]].t())
            targets.append(target)
        box_term = box_loss(torch.cat(predicted), torch.cat(targets))
        return focal_loss(maps.heatmap, torch.stack(heatmaps)) + BOX_LOSS_WEIGHT * box_term
