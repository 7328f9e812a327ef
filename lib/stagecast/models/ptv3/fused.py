"""PTv3's layers in few launches, none of which writes out a gathered copy of its input."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from stagecast.lidar.levels import Level
from stagecast.lidar.sparse import SparseConv3d
from stagecast.models.ptv3.network import Block, Layers, Pooling
from stagecast.runtime.backends.pytorch import autocast_dtype

Affine = tuple[torch.Tensor, torch.Tensor]


class _BlockWeights(NamedTuple):
    conv: SparseConv3d  # with the projection that follows it
    qkv: Affine  # from here on [in, out], which spares each call a transpose
    projection: Affine
    fc1: Affine
    fc2: Affine


class FusedLayers(Layers):
    """It converts a layer's weights on first use, so they must not change afterwards."""

    def __init__(self) -> None:
        self._converted: dict[tuple[nn.Module, torch.dtype], Any] = {}

    def block(self, block: Block, x: torch.Tensor, level: Level, curve: int) -> torch.Tensor:
        from stagecast.lidar.sparse.gemm_kernel import implicit_gemm
        from stagecast.models.ptv3.kernels import add_and_normalize, window_attention

        x = x.to(autocast_dtype(x.device)).contiguous()
        weights: _BlockWeights = self._weights(block, x, _block_weights)
        encoding = implicit_gemm(weights.conv, x, level.neighbours, None, None, relu=False)
        x, normal = add_and_normalize(x, encoding, block.norm1, branch_norm=block.conv_norm)
        attended = window_attention(
            torch.addmm(weights.qkv[1], normal, weights.qkv[0]), level.windows[curve], block.head_size
        )
        projected, places = (
            torch.addmm(weights.projection[1], attended, weights.projection[0]),
            level.places[curve].contiguous(),
        )
        # The last bias is added early, so that the last product can accumulate into the stream.
        x, normal = add_and_normalize(x, projected, block.norm2, table=places, later_bias=weights.fc2[1])
        return x.addmm_(_linear_gelu(normal, *weights.fc1), weights.fc2[0])

    def pool(self, pooling: Pooling, x: torch.Tensor, children: torch.Tensor) -> torch.Tensor:
        from stagecast.models.ptv3.kernels import pool

        projection, norm = self._weights(pooling, x, _pooling_weights)
        return pool(functional.linear(x, *projection), children.contiguous(), *norm)

    def unpool(
        self, up: nn.Module, coarse: torch.Tensor, parents: torch.Tensor, skip: nn.Module, fine: torch.Tensor
    ) -> torch.Tensor:
        from stagecast.models.ptv3.kernels import unpool

        coarse, fine = (
            functional.linear(x, *self._weights(path, x, _folded)) for path, x in ((up, coarse), (skip, fine))
        )
        return unpool(coarse, parents.contiguous(), fine)

    def _weights(self, layer: nn.Module, x: torch.Tensor, convert: Callable[[Any, torch.dtype], Any]) -> Any:
        key = layer, autocast_dtype(x.device)
        if key not in self._converted:
            with torch.autocast(x.device.type, enabled=False):
                self._converted[key] = convert(*key)
        return self._converted[key]


def _linear_gelu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    if x.dtype == torch.float32:
        return functional.gelu(torch.addmm(bias, x, weight))
    # cuBLAS applies the tanh form as it writes. That is within 0.0005 of GELU, less than half precision rounds.
    return torch._addmm_activation(bias, x, weight, use_gelu=True)


def _cast(layer: nn.Linear, dtype: torch.dtype) -> Affine:
    return layer.weight.to(dtype), layer.bias.to(dtype)


def _scale_and_shift(norm: Any) -> Affine:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def _block_weights(block: Block, dtype: torch.dtype) -> _BlockWeights:
    conv, projection = copy.deepcopy(block.conv), block.conv_projection
    conv.weight = nn.Parameter(torch.tensordot(projection.weight, conv.weight, dims=1).to(dtype))
    conv.bias = nn.Parameter(projection(conv.bias))
    layers = (_cast(layer, dtype) for layer in (block.qkv, block.projection, block.fc1, block.fc2))
    return _BlockWeights(conv, *((weight.t(), bias) for weight, bias in layers))


def _pooling_weights(pooling: Pooling, dtype: torch.dtype) -> tuple[Affine, Affine]:
    return _cast(pooling.projection, dtype), _scale_and_shift(pooling.norm)


def _folded(path: nn.Sequential, dtype: torch.dtype) -> Affine:
    linear, norm, _ = path
    return _cast(nn.utils.fuse_linear_bn_eval(linear, norm), dtype)  # type: ignore[type-var, arg-type]
