"""PTv3's encoder and segmentation head, on the tables of a serialized cloud."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from stagecast.errors import ConfigError
from stagecast.lidar.levels import Level, Scheme
from stagecast.lidar.sparse import SubMConv3d
from stagecast.lidar.sparse.modules import Form
from stagecast.models.layers import NORM_EPSILON

MLP_RATIO = 4


def rows_of(features: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """features[table], as one Gather. An engine would read past its input if a table named a row beyond it."""
    return functional.embedding(table.clamp(max=features.shape[0] - 1), features)


def _activated(layer: nn.Module, channels: int) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm1d(channels, NORM_EPSILON), nn.GELU())


def _projection(in_channels: int, out_channels: int) -> nn.Sequential:
    return _activated(nn.Linear(in_channels, out_channels), out_channels)


class NeighbourConv(SubMConv3d):
    def forward(self, x: torch.Tensor, neighbours: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return Form().multiply(self, x, neighbours, None, False)


class Stem(nn.Sequential):
    """A Linear layer, or with a kernel above 1 a sparse convolution; then BatchNorm and GELU."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int) -> None:
        is_sparse = kernel > 1
        first = (
            NeighbourConv(in_channels, out_channels, kernel, bias=False)
            if is_sparse
            else nn.Linear(in_channels, out_channels)
        )
        super().__init__(*_activated(first, out_channels))
        self.is_sparse = is_sparse

    def forward(self, x: torch.Tensor, level: Level) -> torch.Tensor:  # type: ignore[override]
        first, norm, activation = self
        return activation(norm(first(x, level.stem_neighbours) if self.is_sparse else first(x)))


class Block(nn.Module):
    """A sparse convolution as the encoding of position, attention within windows, and an MLP."""

    def __init__(self, channels: int, head_size: int) -> None:
        super().__init__()
        if channels % head_size:
            raise ConfigError(f"PTv3: {channels} channels are not a whole number of heads of size {head_size}.")
        self.head_size = head_size
        self.conv = NeighbourConv(channels, channels, 3)
        self.conv_projection = nn.Linear(channels, channels)
        self.conv_norm = nn.LayerNorm(channels)
        self.norm1 = nn.LayerNorm(channels)
        self.norm2 = nn.LayerNorm(channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.projection = nn.Linear(channels, channels)
        self.fc1 = nn.Linear(channels, MLP_RATIO * channels)
        self.fc2 = nn.Linear(MLP_RATIO * channels, channels)

    def forward(self, x: torch.Tensor, level: Level, curve: int, skip: torch.Tensor | None = None) -> torch.Tensor:
        """Given `skip`, the convolution reads that in place of `x`."""
        x = x + self.conv_norm(self.conv_projection(self.conv(x if skip is None else skip, level.neighbours)))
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
        self.projection = nn.Linear(in_channels, out_channels)
        self.norm = nn.BatchNorm1d(out_channels, NORM_EPSILON)

    def forward(self, x: torch.Tensor, children: torch.Tensor) -> torch.Tensor:
        return functional.gelu(self.norm(rows_of(self.projection(x), children).amax(dim=1)))


class Layers:
    """How the layers run. This one calls them; a subclass may compute the same in fewer launches."""

    def begin(self, device: torch.device) -> None:
        """Called before a network's first layer, once its levels' tables are made."""

    def stem(self, stem: Stem, x: torch.Tensor, level: Level) -> torch.Tensor:
        return stem(x, level)

    def blocks(self, blocks: "Blocks", x: torch.Tensor, level: Level, skip: torch.Tensor | None) -> torch.Tensor:
        """`skip` is for the first block."""
        for block, curve in blocks.with_curves():
            x = self.block(block, x, level, curve, skip)
            skip = None
        return x

    def block(self, block: Block, x: torch.Tensor, level: Level, curve: int, skip: torch.Tensor | None) -> torch.Tensor:
        return block(x, level, curve, skip)

    def linear(self, layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
        return layer(x)

    def pool(self, pooling: Pooling, x: torch.Tensor, children: torch.Tensor) -> torch.Tensor:
        return pooling(x, children)

    def unpool(
        self,
        up: nn.Module,
        coarse: torch.Tensor,
        parents: torch.Tensor,
        skip: nn.Module,
        fine: torch.Tensor,
        keeps_skip: bool,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The sum of both paths; and with `keeps_skip`, the skip's own term."""
        raised = rows_of(up(coarse), parents)
        skipped = skip(fine)
        return raised + skipped, (skipped if keeps_skip else None)

    def classify(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each voxel's label, and its probabilities."""
        return logits.argmax(dim=1), logits.softmax(dim=1)


PLAIN = Layers()


class Blocks(nn.ModuleList):
    """One level's blocks, which take the curves in turn. Training starts at a random curve."""

    def __init__(self, channels: int, depth: int, head_size: int, curves: int) -> None:
        super().__init__(Block(channels, head_size) for _ in range(depth))
        self.curves = curves

    def with_curves(self) -> list[tuple[Any, int]]:
        first = int(torch.randint(self.curves, ())) if self.training else 0
        return [(block, number % self.curves) for number, block in enumerate(self, start=first)]

    def forward(self, x: torch.Tensor, level: Level, run: Layers, skip: torch.Tensor | None = None) -> torch.Tensor:
        return run.blocks(self, x, level, skip) if len(self) else x


class Encoder(nn.Module):
    def __init__(
        self, in_channels: int, channels: Sequence[int], depths: Sequence[int], head_size: int, scheme: Scheme
    ) -> None:
        super().__init__()
        self.stem = Stem(in_channels, channels[0], scheme.stem_kernel)
        self.down = nn.ModuleList(map(Pooling, channels, channels[1:]))
        self.blocks = nn.ModuleList(
            Blocks(*sizes, head_size, scheme.curves) for sizes in zip(channels, depths, strict=True)
        )

    def forward(self, x: torch.Tensor, levels: Sequence[Level], run: Layers = PLAIN) -> list[torch.Tensor]:
        features = []
        poolings: list[Any] = [None, *self.down]
        for pooling, blocks, level in zip(poolings, self.blocks, levels, strict=True):
            x = run.pool(pooling, x, level.children) if pooling else run.stem(self.stem, x, level)
            x = blocks(x, level, run)
            features.append(x)
        return features


class SegmentationHead(nn.Module):
    """Gives each finest voxel's logits."""

    def __init__(
        self,
        skip_channels: Sequence[int],
        channels: Sequence[int],
        depths: Sequence[int],
        head_size: int,
        classes: int,
        curves: int,
        convolve_skip: bool,
    ) -> None:
        super().__init__()
        self.convolve_skip = convolve_skip
        self.up = nn.ModuleList(map(_projection, [*channels[1:], skip_channels[-1]], channels))
        self.skip = nn.ModuleList(map(_projection, skip_channels, channels))
        self.blocks = nn.ModuleList(Blocks(*sizes, head_size, curves) for sizes in zip(channels, depths, strict=True))
        self.classifier = nn.Linear(channels[0], classes)

    def forward(self, features: Sequence[torch.Tensor], levels: Sequence[Level], run: Layers = PLAIN) -> torch.Tensor:
        x = features[-1]
        for number in reversed(range(len(self.blocks))):
            level = levels[number]
            fine = features[number]
            x, skip = run.unpool(self.up[number], x, level.parents, self.skip[number], fine, self.convolve_skip)
            x = self.blocks[number](x, level, run, skip)
        return run.linear(self.classifier, x)
