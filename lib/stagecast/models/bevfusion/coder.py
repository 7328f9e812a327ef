"""Between boxes and queries: decoding, and the loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

from stagecast.lidar.boxes import CLASS_SPACING, circle_nms
from stagecast.models.bevfusion.head import Queries
from stagecast.models.losses import BOX_LOSS_WEIGHT, box_loss, encode_labels, focal_loss

FOCAL_ALPHA = 0.25
# Of the matching cost: per unit of score, and per cell of distance.
CLASS_COST, CENTER_COST = 1.0, 1.0


class Proposals(NamedTuple):
    """One frame's queries as the graph gives them. The first three are what Autoware's node reads."""

    bbox_pred: torch.Tensor
    score: torch.Tensor
    label_pred: torch.Tensor
    peak_score: torch.Tensor
    proposal: torch.Tensor

    @classmethod
    def of(cls, queries: Queries) -> "Proposals":
        own_class = queries.logits[0].gather(0, queries.labels)[0]
        peak_scores = queries.peak_scores[0]
        return cls(
            queries.boxes[0], own_class.sigmoid() * peak_scores, queries.labels[0], peak_scores, queries.proposals[0]
        )


@dataclass(frozen=True)
class QueryCoder:
    origin: tuple[float, float]
    cell_size: tuple[float, float]
    score_threshold: float
    nms_radius: float  # 0 turns suppression off
    nms_classes: int  # so many of the first classes are suppressed, each on its own

    def candidates(self, proposals: Proposals) -> dict[str, torch.Tensor]:
        """All proposals as boxes, by falling score."""
        scores, order = proposals.score.float().sort(descending=True, stable=True)
        values = proposals.bbox_pred.float()[:, order]
        x, y = (values[axis : axis + 1] * self.cell_size[axis] + self.origin[axis] for axis in range(2))
        columns = [x, y, values[2:3], values[3:6].exp(), torch.atan2(values[6:7], values[7:8]), values[8:]]
        return {
            "boxes": torch.cat(columns).t(),
            "scores": scores,
            "labels": proposals.label_pred[order],
            "proposals": proposals.proposal[order],
            "margins": (proposals.peak_score - proposals.peak_score[-1:]).float()[order],
        }

    def nms_centers(self, candidates: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The centres as [2, K], moved apart along x so that one suppression serves all classes.

        Each suppressed class gets an offset of its own, and so does each single box of the other classes.
        """
        labels = candidates["labels"]
        alone = torch.arange(self.nms_classes, self.nms_classes + len(labels), device=labels.device)
        x, y = candidates["boxes"][:, :2].t()
        return torch.stack([x + torch.where(labels < self.nms_classes, labels, alone) * CLASS_SPACING, y])

    def decode(self, proposals: Proposals) -> dict[str, torch.Tensor]:
        candidates = self.candidates(proposals)
        keep = candidates["scores"] > self.score_threshold
        if self.nms_radius:
            keep &= circle_nms(self.nms_centers(candidates).t(), self.nms_radius)
        rows = keep.nonzero()[:, 0]
        return {name: values[rows] for name, values in candidates.items()}

    def loss(self, queries: Queries, labels: Sequence[Mapping[str, torch.Tensor]]) -> torch.Tensor:
        from scipy.optimize import linear_sum_assignment

        heatmaps, predicted, targets = [], [], []
        wanted = torch.zeros_like(queries.logits)
        for frame, frame_labels in enumerate(labels):
            heatmap, classes, target = encode_labels(frame_labels, self.origin, self.cell_size, queries.dense_heatmap)
            boxes = queries.boxes[frame].t()
            distance = torch.cdist(boxes[:, :2].detach(), target[:, :2], p=1)
            cost = CENTER_COST * distance - CLASS_COST * queries.logits[frame, classes].detach().sigmoid().t()
            assignment = linear_sum_assignment(cost.nan_to_num().cpu())
            rows, columns = (torch.from_numpy(each).to(cost.device) for each in assignment)
            wanted[frame, classes[columns], rows] = 1
            heatmaps.append(heatmap)
            predicted.append(boxes[rows])
            targets.append(target[columns])

        squared_error = (queries.logits.sigmoid() - wanted).square()
        focal_weight = squared_error * torch.where(wanted == 1, FOCAL_ALPHA, 1 - FOCAL_ALPHA)
        entropy = functional.binary_cross_entropy_with_logits(queries.logits, wanted, reduction="none")
        class_term = (focal_weight * entropy).sum() / wanted.sum().clamp(min=1)
        box_term = box_loss(torch.cat(predicted), torch.cat(targets))
        return focal_loss(queries.dense_heatmap, torch.stack(heatmaps)) + class_term + BOX_LOSS_WEIGHT * box_term
