"""The pillar encoder: a small PointNet over each pillar's points."""

from collections.abc import Sequence

import torch
from torch import nn

from stagecast.models.layers import NORM_EPSILON


class PillarLayer(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels, eps=NORM_EPSILON)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.linear(x).transpose(1, 2)).transpose(1, 2).relu()


class PillarEncoder(nn.Module):
    """[pillars, slots, features] to [pillars, 1, channels].

    Padded rows are not masked: in a pillar that is not full they take part in each maximum, as they
    did in training.
    """

    def __init__(self, in_channels: int, channels: Sequence[int]) -> None:
        super().__init__()
        # All but the last layer fill half of their width; the pillar's maximum fills the rest.
        widths = [*(width // 2 for width in channels[:-1]), channels[-1]]
        self.pfn_layers = nn.ModuleList(map(PillarLayer, [in_channels, *channels[:-1]], widths))

    def forward(self, input_features: torch.Tensor) -> torch.Tensor:
        *hidden_layers, last_layer = self.pfn_layers
        x = input_features
        for layer in hidden_layers:
            x = layer(x)
            x = torch.cat([x, x.amax(dim=1, keepdim=True).expand_as(x)], dim=2)
        return last_layer(x).amax(dim=1, keepdim=True)
