"""From voxel means to a bird's-eye map, through sparse convolutions on a (y, x, z) grid."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stagecast.lidar.sparse import SparseConv3d, SparseModule, SparseSequential, SparseTensor, SubMConv3d
from stagecast.lidar.sparse.forms import TritonTables
from stagecast.lidar.sparse.modules import chosen_form
from stagecast.models.layers import NORM_EPSILON
from stagecast.runtime.backends.pytorch import autocast_dtype


def _norm(channels: int) -> nn.BatchNorm1d:
    return nn.BatchNorm1d(channels, eps=NORM_EPSILON)


class ResidualBlock(SparseModule):
    def __init__(self, channels: int, indice_key: str) -> None:
        super().__init__()
        self.conv1 = SubMConv3d(channels, channels, 3, bias=False, indice_key=indice_key)
        self.bn1 = _norm(channels)
        self.conv2 = SubMConv3d(channels, channels, 3, bias=False, indice_key=indice_key)
        self.bn2 = _norm(channels)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.conv2(self.conv1(x, self.bn1, relu=True), self.bn2, residual=x.features, relu=True)


class SparseEncoder(nn.Module):
    """Encodes the voxels' means as sines and cosines, and convolves them down to a dense map.

    `lowest` and `highest` bound each point feature for that encoding. With 0 `octaves` the means go in as they are.
    """

    lowest: torch.Tensor
    frequencies: torch.Tensor
    phases: torch.Tensor

    def __init__(
        self,
        shape: Sequence[int],
        lowest: Sequence[float],
        highest: Sequence[float],
        channels: Sequence[int],
        blocks: int,
        octaves: int,
    ) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.encodes = octaves > 0
        self.bounds = list(lowest), list(highest)
        low, high = torch.tensor([lowest, highest], dtype=torch.float32)[:, :, None]
        self.register_buffer("lowest", low, persistent=False)
        self.register_buffer("frequencies", math.pi * 2.0 ** torch.arange(octaves) / (high - low), persistent=False)
        self.register_buffer("phases", torch.tensor([math.pi / 2, 0]).view(2, 1, 1), persistent=False)

        def activated(conv: SparseConv3d) -> list[nn.Module]:
            return [conv, _norm(len(conv.weight)), nn.ReLU()]

        channels_per_feature = 2 * octaves if octaves else 1
        stem = SubMConv3d(channels_per_feature * len(lowest), channels[0], 3, bias=False, indice_key="subm1")
        self.conv_input = SparseSequential(*activated(stem))
        levels = OrderedDict[str, nn.Module]()
        for number, width in enumerate(channels, start=1):
            layers: list[nn.Module] = [ResidualBlock(width, f"subm{number}") for _ in range(blocks)]
            if number < len(channels):
                padding = (1, 1, 0) if number == len(channels) - 1 else 1
                layers += activated(SparseConv3d(width, channels[number], 3, 2, padding, bias=False))
            levels[f"encoder_layer{number}"] = SparseSequential(*layers)
        self.encoder_layers = SparseSequential(levels)
        self.conv_out = SparseSequential(
            *activated(SparseConv3d(channels[-1], channels[-1], (1, 1, 3), (1, 1, 2), bias=False))
        )

        for module in self.modules():
            if isinstance(module, SparseConv3d):
                shape = module.geometry.output_shape(shape)
        self.out_channels = channels[-1] * shape[2]
        self.map_shape = (shape[0], shape[1])

    def encoded(self, means: torch.Tensor) -> torch.Tensor:
        if not self.encodes:
            return means
        if isinstance(chosen_form(), TritonTables):
            from stagecast.models.bevfusion.kernels import encode_means

            return encode_means(means, self.lowest, self.frequencies, self.phases, autocast_dtype(means.device))
        # All cosines, then all sines: a quarter turn makes them one operation, with nothing to concatenate.
        return torch.addcmul(self.phases, means[:, None, :, None] - self.lowest, self.frequencies).sin().flatten(1)

    def forward(self, means: torch.Tensor, indices: torch.Tensor, batch_size: int = 1) -> torch.Tensor:
        x: Any = SparseTensor(self.encoded(means), indices, self.shape, batch_size)
        x = self.conv_out(self.encoder_layers(self.conv_input(x)))
        # `x.dense` would copy what the Triton form has already laid out as the map.
        grid = x.form.dense(x).view(batch_size, *x.spatial_shape, x.features.shape[1])
        return grid.transpose(3, 4).flatten(3).permute(0, 3, 1, 2)  # channel c * depth + z, in channels-last memory
