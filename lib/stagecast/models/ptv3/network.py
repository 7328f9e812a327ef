"""PTv3's encoder and segmentation head, on the tables of a serialized cloud."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from stagecast.errors import ConfigError
from stagecast.lidar.levels import CURVES, Level
from stagecast.lidar.sparse import SubMConv3d
from stagecast.lidar.sparse.modules import Form
from stagecast.models.layers import NORM_EPSILON

MLP_RATIO = 4


def rows_of(features: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """features[table], as one Gather. An engine would read past its input if a table named a row beyond it."""
    return functional.embedding(table.clamp(max=features.shape[0] - 1), features)


def _activated(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_channels, out_channels), nn.BatchNorm1d(out_channels, NORM_EPSILON), nn.GELU())


class NeighbourConv(SubMConv3d):
    def forward(self, x: torch.Tensor, neighbours: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return Form().multiply(self, x, neighbours, None, False)


class Block(nn.Module):
    """A sparse convolution as the encoding of position, attention within windows, and an MLP."""

    def __init__(self, channels: int, head_size: int) -> None:
        super().__init__()
        if channels % head_size:
            raise ConfigError(f"PTv3: {channels} channels are not a whole number of heads of size {head_size}.")
        self.head_size = head_size
        self.conv, self.conv_projection = NeighbourConv(channels, channels, 3), nn.Linear(channels, channels)
        self.conv_norm, self.norm1, self.norm2 = (nn.LayerNorm(channels) for _ in range(3))
        self.qkv, self.projection = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.fc1, self.fc2 = nn.Linear(channels, MLP_RATIO * channels), nn.Linear(MLP_RATIO * channels, channels)

    def forward(self, x: torch.Tensor, level: Level, curve: int) -> torch.Tensor:
        x = x + self.conv_norm(self.conv_projection(self.conv(x, level.neighbours)))
        x = x + self.projection(self.attend(self.qkv(self.norm1(x)), level, curve))
        return x + self.fc2(functional.gelu(self.fc1(self.norm2(x))))

    def attend(self, qkv: torch.Tensor, level: Level, curve: int) -> torch.Tensor:
        channels = qkv.shape[1] // 3
        query, key, value = (
            part.unflatten(2, (channels // self.head_size, self.head_size)).transpose(1, 2)
            for part in rows_of(qkv, level.windows[curve]).split(channels, dim=2)
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        return rows_of(attended.transpose(1, 2).reshape(-1, channels), level.places[curve])


class Pooling(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.projection, self.norm = nn.Linear(in_channels, out_channels), nn.BatchNorm1d(out_channels, NORM_EPSILON)

    def forward(self, x: torch.Tensor, children: torch.Tensor) -> torch.Tensor:
        return functional.gelu(self.norm(rows_of(self.projection(x), children).amax(dim=1)))


class Layers:
    """How the layers run. This one calls them; a subclass may compute the same in fewer launches."""

    def blocks(self, blocks: "Blocks", x: torch.Tensor, level: Level) -> torch.Tensor:
        for block, curve in blocks.with_curves():
            x = self.block(block, x, level, curve)
        return x

    def block(self, block: Block, x: torch.Tensor, level: Level, curve: int) -> torch.Tensor:
        return block(x, level, curve)

    def pool(self, pooling: Pooling, x: torch.Tensor, children: torch.Tensor) -> torch.Tensor:
        return pooling(x, children)

    def unpool(
        self, up: nn.Module, coarse: torch.Tensor, parents: torch.Tensor, skip: nn.Module, fine: torch.Tensor
    ) -> torch.Tensor:
        return rows_of(up(coarse), parents) + skip(fine)


PLAIN = Layers()


class Blocks(nn.ModuleList):
    """They take the curves in turn. Training starts at a random one."""

    def __init__(self, channels: int, depth: int, head_size: int) -> None:
        super().__init__(Block(channels, head_size) for _ in range(depth))

    def with_curves(self) -> list[tuple[Any, int]]:
        first = int(torch.randint(CURVES, ())) if self.training else 0
        return [(block, number % CURVES) for number, block in enumerate(self, start=first)]

    def forward(self, x: torch.Tensor, level: Level, run: Layers) -> torch.Tensor:
        return run.blocks(self, x, level) if len(self) else x


class Encoder(nn.Module):
    def __init__(self, in_channels: int, channels: Sequence[int], depths: Sequence[int], head_size: int) -> None:
        super().__init__()
        self.stem = _activated(in_channels, channels[0])
        self.down = nn.ModuleList(map(Pooling, channels, channels[1:]))
        self.blocks = nn.ModuleList(Blocks(*sizes, head_size) for sizes in zip(channels, depths, strict=True))

    def forward(self, x: torch.Tensor, levels: Sequence[Level], run: Layers = PLAIN) -> list[torch.Tensor]:
        features = []
        poolings: list[Any] = [None, *self.down]
        for pooling, blocks, level in zip(poolings, self.blocks, levels, strict=True):
            x = blocks(run.pool(pooling, x, level.children) if pooling else self.stem(x), level, run)
            features.append(x)
        return features


class SegmentationHead(nn.Module):
    """Gives each finest voxel's logits."""

    def __init__(
        self, skip_channels: Sequence[int], channels: Sequence[int], depths: Sequence[int], head_size: int, classes: int
    ) -> None:
        super().__init__()
        self.up = nn.ModuleList(map(_activated, [*channels[1:], skip_channels[-1]], channels))
        self.skip = nn.ModuleList(map(_activated, skip_channels, channels))
        self.blocks = nn.ModuleList(Blocks(*sizes, head_size) for sizes in zip(channels, depths, strict=True))
        self.classifier = nn.Linear(channels[0], classes)

    def forward(self, features: Sequence[torch.Tensor], levels: Sequence[Level], run: Layers = PLAIN) -> torch.Tensor:
        x = features[-1]
        for number in reversed(range(len(self.blocks))):
            x = run.unpool(self.up[number], x, levels[number].parents, self.skip[number], features[number])
            x = self.blocks[number](x, levels[number], run)
        return self.classifier(x)
