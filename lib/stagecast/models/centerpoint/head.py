"""The centre head: one map of class logits, and maps of the box at each cell."""

from typing import NamedTuple

import torch
from torch import nn

from stagecast.models.layers import NORM_EPSILON, ConvBlock, conv3x3, initialize_branch


class HeadMaps(NamedTuple):
    """Each [batch, channels, y, x]. Autoware's node binds them by position, so the order is fixed."""

    heatmap: torch.Tensor  # class logits
    reg: torch.Tensor  # x, y of the centre within the cell
    height: torch.Tensor  # z of the centre
    dim: torch.Tensor  # log length, width, height
    rot: torch.Tensor  # sin, cos of yaw
    vel: torch.Tensor  # vx, vy


def branches(
    channels: int, classes: int, kernels: tuple[int, int] = (3, 1), epsilon: float = NORM_EPSILON
) -> dict[str, nn.Module]:
    """`kernels` are the sizes of each branch's hidden convolution and of its last."""
    result: dict[str, nn.Module] = {}
    for name, width in zip(HeadMaps._fields, (classes, 2, 1, 3, 2, 2), strict=True):
        hidden = ConvBlock(nn.Conv2d(channels, channels, kernels[0], padding=kernels[0] // 2, bias=False), epsilon)
        output = nn.Conv2d(channels, width, kernels[1], padding=kernels[1] // 2)
        initialize_branch(name, output)
        result[name] = nn.Sequential(hidden, output)
    return result


class CenterHead(nn.Module):
    def __init__(self, in_channels: int, channels: int, classes: int) -> None:
        super().__init__()
        self.shared_conv = conv3x3(in_channels, channels)
        for name, branch in branches(channels, classes).items():
            self.add_module(name, branch)

    def branches_of(self, name: str) -> list[nn.Module]:
        return [self.get_submodule(name)]

    def forward(self, x: torch.Tensor) -> HeadMaps:
        shared = self.shared_conv(x)
        return HeadMaps(*(getattr(self, name)(shared) for name in HeadMaps._fields))
