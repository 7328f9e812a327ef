"""Loss terms that centre-based detectors share."""

from collections.abc import Mapping

import torch
from torch.nn import functional

from stagecast.errors import DataError

BOX_LOSS_WEIGHT = 0.25


def encode_labels(
    labels: Mapping[str, torch.Tensor],
    origin: tuple[float, float],
    cell_size: tuple[float, float],
    logits: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """One frame's targets for [batch, classes, y, x] `logits`. Objects that lie outside the map are left out.

    Returns the heatmap, each object's class, and its row: x, y in cells; z; log length, width, height; sin, cos of
    the yaw; vx, vy.
    """
    class_count, height, width = logits.shape[1:]
    corner, step, limits = logits.new_tensor([origin, cell_size, (width, height)])
    boxes, classes = labels["boxes"].to(logits.device), labels["classes"].to(logits.device)
    if (classes >= class_count).any():
        raise DataError(f"a label has class {int(classes.max())}; the model has {class_count} classes.")
    position = (boxes[:, :2] - corner) / step
    inside = ~((position < 0) | (position >= limits)).any(dim=1)
    boxes, classes, position = boxes[inside], classes[inside], position[inside]
    yaw = boxes[:, 6:7]
    rows = torch.cat([position, boxes[:, 2:3], boxes[:, 3:6].log(), yaw.sin(), yaw.cos(), boxes[:, 7:9]], dim=1)
    heatmap = _gaussian_heatmap(position.long(), boxes[:, 3:5] / step, classes, logits.shape[1:])
    return heatmap, classes, rows


def _gaussian_heatmap(
    centers: torch.Tensor, extents: torch.Tensor, classes: torch.Tensor, shape: torch.Size
) -> torch.Tensor:
    """A [classes, y, x] target with a peak of 1 at each integer (x, y) centre. Extents are in cells."""
    heatmap = extents.new_zeros(shape)
    radius = _gaussian_radius(extents).floor().clamp(min=2)[:, None, None]
    dx = torch.arange(shape[2], device=centers.device) - centers[:, 0, None, None]
    dy = torch.arange(shape[1], device=centers.device)[:, None] - centers[:, 1, None, None]
    sigma = (2 * radius + 1) / 6
    is_within_radius = (dx.abs() <= radius) & (dy.abs() <= radius)
    bumps = torch.exp(-(dx**2 + dy**2) / (2 * sigma**2)) * is_within_radius
    return heatmap.scatter_reduce_(0, classes[:, None, None].expand_as(bumps), bumps, "amax")


def _gaussian_radius(extents: torch.Tensor, overlap: float = 0.1) -> torch.Tensor:
    """How far a box can move along both axes and still overlap its place by this much."""
    total = extents.sum(dim=1)
    area = extents.prod(dim=1)
    return (total - (total**2 - 4 * area * (1 - overlap) / (1 + overlap)).sqrt()) / 2


def focal_loss(logits: torch.Tensor, heatmap: torch.Tensor) -> torch.Tensor:
    """CornerNet's penalty-reduced focal loss, per object."""
    is_center = heatmap == 1
    probability = logits.sigmoid()
    at_centers = (1 - probability) ** 2 * functional.logsigmoid(logits)
    elsewhere = (1 - heatmap) ** 4 * probability**2 * functional.logsigmoid(-logits)
    return -torch.where(is_center, at_centers, elsewhere).sum() / is_center.sum().clamp(min=1)


def box_loss(predicted: torch.Tensor, target: torch.Tensor, velocity_weight: float = 0.2) -> torch.Tensor:
    """L1 loss per object over rows that end in vx, vy.

    An untracked object's velocity is not finite and is left out. Non-finite geometry is a fault in the
    labels, and is left to show in the loss.
    """
    tracked = target[:, -2:].isfinite()
    # NaN * 0 is NaN, so the target is zeroed as well as masked.
    target = torch.cat([target[:, :-2], torch.where(tracked, target[:, -2:], 0)], dim=1)
    weights = torch.cat([torch.ones_like(target[:, :-2]), tracked * velocity_weight], dim=1)
    return ((predicted - target).abs() * weights).sum() / max(len(target), 1)
