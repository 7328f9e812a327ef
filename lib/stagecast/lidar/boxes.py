"""Operations on boxes."""

import torch


def circle_nms(centers: torch.Tensor, radius: float) -> torch.Tensor:
    """Which of the (x, y) centres, sorted by falling score, greedy suppression keeps."""
    suppresses = ((centers[:, None] - centers).square().sum(dim=2) <= radius**2).triu(diagonal=1).float()
    keep = suppresses.new_ones(len(centers))
    # Each round settles at least one more box, and the fixed point is the greedy result. Asking whether
    # it is reached waits for the device, so that is done only every other round.
    while True:
        before = (keep @ suppresses).eq_(0)
        keep = (before @ suppresses).eq_(0)
        if torch.equal(keep, before):
            return keep.bool()
