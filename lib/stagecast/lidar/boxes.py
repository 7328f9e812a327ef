"""Operations on boxes. Each NMS takes them sorted by falling score, and returns a mask of those that it keeps."""

import torch

# Classes are moved this far apart, so that one suppression serves them all.
CLASS_SPACING = 1024.0
TINY = 1e-12  # stands in for a divisor of 0


def circle_nms(centers: torch.Tensor, radius: float) -> torch.Tensor:
    """`centers` is [N, 2]."""
    return _greedy((centers[:, None] - centers).square().sum(dim=2) <= radius**2)


def rotated_nms(boxes: torch.Tensor, iou: float) -> torch.Tensor:
    return _greedy(rotated_iou(boxes) > iou)


def rotated_iou(boxes: torch.Tensor) -> torch.Tensor:
    """The IoU, seen from above, of each pair of boxes (x, y, z, length, width, height, yaw).

    In the first box's frame, x and y of the second's outline are clamped to the first. The clamped outline encloses
    the intersection. Nothing depends on where edges cross, so edges that coincide need no special case.
    """
    x, y, _, length, width, _, yaw = boxes[:, :7].t()
    cos, sin = yaw.cos()[:, None], yaw.sin()[:, None]
    gap_x, gap_y = x - x[:, None], y - y[:, None]
    turn = yaw - yaw[:, None]
    along = boxes.new_tensor([0.5, -0.5, -0.5, 0.5])[:, None, None] * length
    across = boxes.new_tensor([0.5, 0.5, -0.5, -0.5])[:, None, None] * width
    corner_x = gap_x * cos + gap_y * sin + along * turn.cos() - across * turn.sin()
    corner_y = gap_y * cos - gap_x * sin + along * turn.sin() + across * turn.cos()
    halves = length[:, None] / 2, width[:, None] / 2
    shared = _clamped_area(corner_x, corner_y, corner_x.roll(-1, 0), corner_y.roll(-1, 0), *halves).sum(dim=0)
    area = length * width
    return shared / (area + area[:, None] - shared)


def _clamped_area(
    x0: torch.Tensor, y0: torch.Tensor, x1: torch.Tensor, y1: torch.Tensor, half_x: torch.Tensor, half_y: torch.Tensor
) -> torch.Tensor:
    """The integral of x dy along an edge, with x clamped to ±half_x and y to ±half_y."""
    low, high = y0.clamp(-half_y, half_y), y1.clamp(-half_y, half_y)
    start = x0 + (x1 - x0) * _fraction(low, y0, y1)  # the edge's x at `low`
    end = x0 + (x1 - x0) * _fraction(high, y0, y1)
    first, last = start.clamp(-half_x, half_x), end.clamp(-half_x, half_x)
    # The clamped x stays at `first`, changes linearly, and then stays at `last`.
    mean = last + (first - last) * (_fraction(first, start, end) + _fraction(last, start, end)) / 2
    return mean * (high - low)


def _fraction(value: torch.Tensor, start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    """How far `value` lies from `start` to `end`, between 0 and 1."""
    return ((value - start) / torch.where(end == start, TINY, end - start)).clamp(0, 1)


def _greedy(conflicts: torch.Tensor) -> torch.Tensor:
    suppresses = conflicts.triu(diagonal=1).float()
    keep = suppresses.new_ones(len(conflicts))
    # Each round settles at least one more box, and the fixed point is the greedy result. Asking whether
    # it is reached waits for the device, so that is done only every other round.
    while True:
        before = (keep @ suppresses).eq_(0)
        keep = (before @ suppresses).eq_(0)
        if torch.equal(keep, before):
            return keep.bool()
