"""The oracle for labels: which points a box holds."""

import torch


def points_in_boxes(points: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """A [boxes, points] mask."""
    x, y, z = (points[None, :, :3] - boxes[:, None, :3]).unbind(dim=2)
    cos, sin = boxes[:, 6:7].cos(), boxes[:, 6:7].sin()
    local = torch.stack([x * cos + y * sin, y * cos - x * sin, z], dim=2)
    return (local.abs() <= boxes[:, None, 3:6] / 2).all(dim=2)
