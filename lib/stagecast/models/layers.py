"""The bird's-eye backbone and neck that detectors share. Attribute names follow autoware-ml's weights."""

from collections.abc import Sequence

import torch
from torch import nn

NORM_EPSILON = 1e-3
HEATMAP_BIAS = -2.19  # every cell starts at a score of 0.1
CLASSES = ("car", "truck", "bus", "bicycle", "pedestrian", "traffic_cone", "barrier")


class ConvBlock(nn.Module):
    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d, epsilon: float = NORM_EPSILON) -> None:
        super().__init__()
        self.conv = conv
        self.norm = nn.BatchNorm2d(conv.out_channels, eps=epsilon)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.conv(x)).relu()


def conv3x3(in_channels: int, out_channels: int, stride: int = 1, epsilon: float = NORM_EPSILON) -> ConvBlock:
    return ConvBlock(nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False), epsilon)


class SecondBackbone(nn.Module):
    """Levels of one strided 3x3 convolution and `depth` plain ones."""

    def __init__(
        self, in_channels: int, channels: Sequence[int], depths: Sequence[int], strides: Sequence[int]
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList()
        inputs = [in_channels, *channels[:-1]]
        for before, width, depth, stride in zip(inputs, channels, depths, strides, strict=True):
            strided = conv3x3(before, width, stride)
            plain = [conv3x3(width, width) for _ in range(depth)]
            self.blocks.append(nn.Sequential(strided, *plain))

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        levels = []
        for block in self.blocks:
            x = block(x)
            levels.append(x)
        return levels


class SecondNeck(nn.Module):
    """Brings every level to one resolution and concatenates them. A scale below 1 shrinks a level."""

    def __init__(self, in_channels: Sequence[int], channels: int, scales: Sequence[float]) -> None:
        super().__init__()
        self.out_channels = channels * len(scales)
        self.blocks = nn.ModuleList(
            ConvBlock(_resampling(width, channels, scale)) for width, scale in zip(in_channels, scales, strict=True)
        )

    def forward(self, levels: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([block(level) for block, level in zip(self.blocks, levels, strict=True)], dim=1)


def _resampling(in_channels: int, out_channels: int, scale: float) -> nn.Conv2d | nn.ConvTranspose2d:
    if scale >= 1:
        return nn.ConvTranspose2d(in_channels, out_channels, round(scale), stride=round(scale), bias=False)
    return nn.Conv2d(in_channels, out_channels, round(1 / scale), stride=round(1 / scale), bias=False)


@torch.no_grad()
def initialize_branch(name: str, output_layer: nn.Module) -> None:
    """Start a head's branch near a plausible box: a low score, a size of 1 m, a heading of 0."""
    weight, bias = output_layer.get_parameter("weight"), output_layer.get_parameter("bias")
    if name == "heatmap":
        bias.fill_(HEATMAP_BIAS)
    else:
        weight.mul_(0.2)
        bias.zero_()
        if name == "rot":
            bias[-1] = 1  # the cosine
