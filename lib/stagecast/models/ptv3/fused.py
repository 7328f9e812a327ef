"""PTv3's layers in few launches, none of which writes out a gathered copy of its input."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from stagecast.lidar.levels import Level
from stagecast.lidar.sparse import SparseConv3d
from stagecast.models.ptv3.network import Block, Blocks, Layers, Pooling, Stem
from stagecast.runtime.backends.cuda_graphs import GraphPool
from stagecast.runtime.backends.pytorch import autocast_dtype

if TYPE_CHECKING:
    from stagecast.models.ptv3.replayed import BlockTables, Pools, ReplayedLevel

Affine = tuple[torch.Tensor, torch.Tensor]


class _BlockWeights(NamedTuple):
    conv: SparseConv3d  # with the projection that follows it
    qkv: Affine
    projection: Affine
    fc1: Affine
    fc2: Affine


class FusedLayers(Layers):
    """Runs the layers as Triton kernels. It converts their weights on first use, so those must not change later."""

    def __init__(self) -> None:
        self._converted: dict[tuple[nn.Module, torch.dtype], Any] = {}
        self._replayed: dict[Blocks, ReplayedLevel] = {}
        self._pools: Pools | None = None
        self._levels_are_ready: torch.cuda.Event

    def begin(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._levels_are_ready = torch.cuda.current_stream(device).record_event()

    def stem(self, stem: Stem, x: torch.Tensor, level: Level) -> torch.Tensor:
        from stagecast.lidar.sparse.gemm_kernel import implicit_gemm
        from stagecast.models.ptv3.kernels import embed

        if not stem.is_sparse:
            weight, bias = self._weights(stem, x, lambda stem, _: _folded(stem, torch.float32))
            return embed(x.contiguous(), weight, bias, autocast_dtype(x.device))
        conv = self._weights(stem, x, _stem_weights)
        return functional.gelu(implicit_gemm(conv, x, level.stem_neighbours, None))

    def blocks(self, blocks: Blocks, x: torch.Tensor, level: Level, skip: torch.Tensor | None) -> torch.Tensor:
        """It may overwrite `x`, and its result is valid until these blocks run again."""
        from stagecast.models.ptv3.replayed import BlockTables, Pools, ReplayedLevel, can_replay

        x = x.to(autocast_dtype(x.device)).contiguous()
        work = partial(self._in_place, blocks)
        if not can_replay(x, level):
            work(x, BlockTables.of(level), skip)
            return x
        if blocks not in self._replayed or not self._replayed[blocks].fits(x, level):
            self._pools = self._pools or Pools(GraphPool(x.device), GraphPool(x.device))
            self._replayed[blocks] = ReplayedLevel(work, x, level, skip is not None, self._pools)
            torch.cuda.empty_cache()  # of its rehearsal, which no frame needs
            self.begin(x.device)  # the side stream must wait for the new buffers too
        return self._replayed[blocks](x, level, skip, self._levels_are_ready)

    def _in_place(self, blocks: Blocks, x: torch.Tensor, tables: BlockTables, skip: torch.Tensor | None) -> None:
        from stagecast.lidar.sparse.gemm_kernel import implicit_gemm
        from stagecast.models.ptv3.kernels import window_attention
        from stagecast.models.ptv3.narrow_kernels import after_attention, before_attention, is_narrow
        from stagecast.models.ptv3.wide_layers import WideLayers, WideLayersOfAnySize

        if is_narrow(x):
            before, after = before_attention, after_attention
        else:
            # The rows of a replayed level are few sizes, but a level of one window has another in every frame.
            wide = WideLayers() if tables.windows.shape[1] > 1 else WideLayersOfAnySize()
            before, after = wide.before_attention, wide.after_attention
        for block, curve in blocks.with_curves():
            weights: _BlockWeights = self._weights(block, x, _block_weights)
            encoding = implicit_gemm(weights.conv, x if skip is None else skip, tables.tiles, tables.row_count)
            skip = None  # only the first block reads it
            qkv = before(x, encoding, block.conv_norm, block.norm1, weights.qkv)
            attended = window_attention(qkv, tables.windows[curve], block.head_size, tables.row_count)
            places = tables.places[curve].contiguous()
            after(x, attended, places, weights.projection, block.norm2, weights.fc1, weights.fc2)

    def linear(self, layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
        from stagecast.lidar.sparse.gemm_kernel import linear

        return linear(x, *self._weights(layer, x, _cast))

    def pool(self, pooling: Pooling, x: torch.Tensor, children: torch.Tensor) -> torch.Tensor:
        from stagecast.models.ptv3.kernels import pool

        norm = self._weights(pooling.norm, x, lambda norm, _: _scale_and_shift(norm))
        return pool(self.linear(pooling.projection, x), children.contiguous(), *norm)

    def unpool(
        self,
        up: nn.Module,
        coarse: torch.Tensor,
        parents: torch.Tensor,
        skip: nn.Module,
        fine: torch.Tensor,
        keeps_skip: bool,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        from stagecast.lidar.sparse.gemm_kernel import linear
        from stagecast.models.ptv3.kernels import unpool

        coarse = linear(coarse, *self._weights(up, coarse, _folded))
        fine = linear(fine, *self._weights(skip, fine, _folded))
        skipped = torch.empty_like(fine) if keeps_skip else None
        return unpool(coarse, parents.contiguous(), fine, skipped), skipped

    def classify(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        from stagecast.models.ptv3.kernels import classify

        return classify(logits)

    def _weights(self, layer: nn.Module, x: torch.Tensor, convert: Callable[[Any, torch.dtype], Any]) -> Any:
        key = layer, autocast_dtype(x.device)
        if key not in self._converted:
            with torch.autocast(x.device.type, enabled=False):
                self._converted[key] = convert(*key)
        return self._converted[key]


def _cast(layer: nn.Linear, dtype: torch.dtype) -> Affine:
    return layer.weight.to(dtype).contiguous(), layer.bias.to(dtype)


def _scale_and_shift(norm: Any) -> Affine:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def _block_weights(block: Block, dtype: torch.dtype) -> _BlockWeights:
    """The Linear layer that follows the convolution is folded into it."""
    conv = copy.deepcopy(block.conv)
    projection = block.conv_projection
    conv.weight = nn.Parameter(torch.tensordot(projection.weight, conv.weight, dims=1).to(dtype))
    conv.bias = nn.Parameter(projection(conv.bias))
    layers = (_cast(layer, dtype) for layer in (block.qkv, block.projection, block.fc1, block.fc2))
    return _BlockWeights(conv, *layers)


def _stem_weights(stem: Stem, dtype: torch.dtype) -> SparseConv3d:
    conv: Any = copy.deepcopy(stem[0])
    scale, shift = _scale_and_shift(stem[1])
    conv.weight = nn.Parameter((conv.weight * scale.view(-1, 1, 1, 1, 1)).to(dtype))
    conv.bias = nn.Parameter(shift)
    return conv


def _folded(path: nn.Sequential, dtype: torch.dtype) -> Affine:
    linear, norm, _ = path
    return _cast(nn.utils.fuse_linear_bn_eval(linear, norm), dtype)  # type: ignore[type-var, arg-type]
