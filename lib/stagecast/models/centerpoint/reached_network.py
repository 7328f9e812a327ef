"""Backbone, neck and head as sparse convolutions, on only the cells whose receptive field holds a point.

At long range those are less than half. It is exact, and keeps nothing between frames: the other cells take their values
from a small empty map that goes through the same layers. lidar/reach_kernels.py explains that map.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from stagecast.lidar.sparse import SparseConv3d
from stagecast.models.centerpoint.head import CenterHead, HeadMaps
from stagecast.models.centerpoint.tasks import TaskHeads
from stagecast.models.layers import SecondBackbone, SecondNeck
from stagecast.runtime.backends.pytorch import autocast_dtype

if TYPE_CHECKING:
    from stagecast.lidar.reach_kernels import Reach


class _Resampling(NamedTuple):
    """The neck's layer for one level, and by how much it enlarges or shrinks the level."""

    conv: SparseConv3d
    up: int
    down: int


class _Layers(NamedTuple):
    levels: list[list[SparseConv3d]]
    neck: list[_Resampling]
    shared: SparseConv3d
    hidden: SparseConv3d  # of all branches
    output: SparseConv3d
    widths: list[int]  # of the head's maps


class ReachedNetwork(nn.Module):
    """The accelerated module of the dense graph. It converts the weights on first use, so they must not change then."""

    def __init__(self, backbone: SecondBackbone, neck: SecondNeck, head: CenterHead | TaskHeads) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.head = head
        levels: list[Any] = list(backbone.blocks)
        self.strides: list[int] = [level[0].conv.stride[0] for level in levels]
        # How far each level looks, in its input's cells.
        self.radii = [1 + (len(level) - 1) * stride for level, stride in zip(levels, self.strides, strict=True)]
        self.period = math.prod(self.strides)  # an empty canvas gives a pattern that repeats after so many cells
        branch: Any = head.branches_of("heatmap")[0]
        self.kernels: tuple[int, int] = branch[0].conv.kernel_size[0], branch[1].kernel_size[0]
        self.head_radius = 1 + sum(kernel // 2 for kernel in self.kernels)  # the shared convolution and a branch's
        # The margin is a whole number of periods that the zero padding at the border cannot reach past.
        receptive_radius = sum(radius * math.prod(self.strides[:number]) for number, radius in enumerate(self.radii))
        self.margin = (math.ceil(receptive_radius / self.period) + self.head_radius) * self.period

    @staticmethod
    def suits(neck: SecondNeck) -> bool:
        """Not a neck that shrinks every level, since its pattern repeats only after more cells than `period`."""
        last: Any = neck.blocks[-1]
        return isinstance(last.conv, nn.ConvTranspose2d)

    def forward(self, canvas: torch.Tensor) -> HeadMaps:
        from stagecast.lidar.gather_kernel import gather_rows
        from stagecast.lidar.reach_kernels import spread, window_table
        from stagecast.lidar.sparse.gemm_kernel import implicit_gemm

        layers = self._layers
        levels = self._backbone(canvas)
        coarsest, _ = levels[-1]
        up = layers.neck[-1].up
        reach = spread(coarsest, coarsest.plane.scaled(up=up), math.ceil(self.head_radius / up))
        x = implicit_gemm(layers.shared, *self._neck(levels, reach), reach.total, relu=True)
        del levels  # frees their rows before the head takes memory
        # A kernel of size 1 needs no table.
        tables = {size: window_table(reach, reach, size, padding=size // 2) for size in set(self.kernels) - {1}}
        x = implicit_gemm(layers.hidden, x, tables.get(self.kernels[0]), reach.total, relu=True)
        x = implicit_gemm(layers.output, x, tables.get(self.kernels[1]), reach.total)
        assert reach.cell_rows is not None
        maps = gather_rows(x, reach.cell_rows).float().view(1, reach.plane.height, reach.plane.width, -1)
        return HeadMaps(*maps.permute(0, 3, 1, 2).split(layers.widths, dim=1))

    def _backbone(self, canvas: torch.Tensor) -> list[tuple[Reach, torch.Tensor]]:
        """Each level's cells, and their rows of features."""
        from stagecast.lidar.reach_kernels import Plane, occupied_cells, spread, window_table
        from stagecast.lidar.sparse.gemm_kernel import implicit_gemm

        _, channels, height, width = canvas.shape
        x = canvas.permute(0, 2, 3, 1).reshape(height * width, channels).to(autocast_dtype(canvas.device)).contiguous()
        reach = occupied_cells(x, Plane(height, width, self.margin, self.period))
        levels = []
        for (first, *others), stride, radius in zip(self._layers.levels, self.strides, self.radii, strict=True):
            source = reach
            reach = spread(source, source.plane.scaled(down=stride), radius)
            x = implicit_gemm(first, x, window_table(source, reach, 3, stride, padding=1), reach.total, relu=True)
            table = window_table(reach, reach, 3, padding=1)
            for conv in others:
                x = implicit_gemm(conv, x, table, reach.total, relu=True)
            levels.append((reach, x))
        return levels

    def _neck(self, levels: Sequence[tuple[Reach, torch.Tensor]], target: Reach) -> tuple[torch.Tensor, torch.Tensor]:
        """All levels' rows one after another, and the table by which the shared convolution reads them in place."""
        from stagecast.lidar.reach_kernels import window_table
        from stagecast.lidar.sparse.gemm_kernel import implicit_gemm

        neck = self._layers.neck
        # A level that shrinks is computed on the target's cells, and any other on its own.
        reaches = [target if layer.down > 1 else reach for layer, (reach, _) in zip(neck, levels, strict=True)]
        sizes = [len(reach.row_cells) * layer.up**2 for layer, reach in zip(neck, reaches, strict=True)]
        stacked = levels[0][1].new_empty(sum(sizes), self.neck.out_channels // len(neck))
        table = target.row_cells.new_empty(len(target.row_cells), len(neck), 9)
        for number, (layer, (source, x), reach) in enumerate(zip(neck, levels, reaches, strict=True)):
            first_row = sum(sizes[:number])
            windows = window_table(source, target, layer.down, layer.down) if layer.down > 1 else None
            implicit_gemm(layer.conv, x, windows, reach.total, relu=True, out=stacked[first_row:])
            window_table(reach, target, 3, padding=1, up=layer.up, first_row=first_row, out=table[:, number])
        return stacked, table.flatten(1)

    @cached_property
    def _layers(self) -> _Layers:
        levels: list[Any] = list(self.backbone.blocks)
        by_map: list[list[Any]] = [self.head.branches_of(name) for name in HeadMaps._fields]
        branches = [branch for own in by_map for branch in own]
        shared_weight, shared_bias = _folded(self.head.shared_conv)
        hidden_weights, hidden_biases = zip(*(_folded(hidden) for hidden, _ in branches), strict=True)
        output_weight = torch.block_diag(*(output.weight.flatten(1) for _, output in branches))
        output_weight = output_weight.unflatten(1, (-1, self.kernels[1], self.kernels[1]))
        return _Layers(
            levels=[[_as_sparse(*_folded(block)) for block in level] for level in levels],
            neck=[_resampling(block) for block in self.neck.blocks],
            shared=_as_sparse(shared_weight, shared_bias, groups=len(levels)),
            hidden=_as_sparse(torch.cat(hidden_weights), torch.cat(hidden_biases)),
            output=_as_sparse(output_weight, torch.cat([output.bias for _, output in branches])),
            widths=[sum(output.out_channels for _, output in own) for own in by_map],
        )


def _folded(block: Any) -> tuple[torch.Tensor, torch.Tensor]:
    fused = nn.utils.fuse_conv_bn_eval(block.conv, block.norm, transpose=block.conv.transposed)
    return fused.weight, fused.bias


def _resampling(block: Any) -> _Resampling:
    weight, bias = _folded(block)
    scale = block.conv.stride[0]
    if not block.conv.transposed:
        return _Resampling(_as_sparse(weight, bias), up=1, down=scale)
    # One product gives a cell's finer cells side by side, which read as consecutive rows.
    side_by_side = weight.permute(2, 3, 1, 0).flatten(0, 2)
    return _Resampling(_as_sparse(side_by_side[:, :, None, None], bias.repeat(scale**2)), up=scale, down=1)


def _as_sparse(weight: torch.Tensor, bias: torch.Tensor, groups: int = 1) -> SparseConv3d:
    """A Conv2d as a sparse layer. The kernel's first axis runs over `groups` equal parts of the input channels."""
    weight = weight.unflatten(1, (groups, -1)).permute(0, 1, 3, 4, 2)
    with torch.device("meta"):
        conv = SparseConv3d(weight.shape[-1], len(weight), weight.shape[1:4])
    conv.weight = nn.Parameter(weight, requires_grad=False)
    conv.bias = nn.Parameter(bias, requires_grad=False)
    return conv
