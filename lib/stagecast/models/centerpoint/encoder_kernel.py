"""The pillar encoder as one Triton kernel over the points themselves.

The second layer's weight splits into a part for each point and a part for the pillar's maximum. Bias and
ReLU are monotonic, so they can follow the maximum, and one pass over the points is enough.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from stagecast.models.centerpoint.encoder import PillarEncoder, PillarLayer

PILLAR_BLOCK = 16


@triton.jit
def _folded_layer(
    layer: tl.tuple, first: tl.tensor, INPUTS: tl.constexpr, STRIDE: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Weight columns from `first` on, as [ROWS, COLUMNS], and the bias, with BatchNorm folded in."""
    weight, gamma, beta, mean, variance, epsilon = layer
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    real = column < OUTPUTS
    scale = tl.load(gamma + column, real, other=0.0) / tl.sqrt(tl.load(variance + column, real, other=1.0) + epsilon)
    bias = tl.load(beta + column, real, other=0.0) - tl.load(mean + column, real, other=0.0) * scale
    return tl.load(weight + column * STRIDE + first + row, real & (row < INPUTS), other=0.0) * scale, bias


@triton.jit
def _encode(
    features: tl.tensor, starts: tl.tensor, sizes: tl.tensor, result: tl.tensor, first_layer: tl.tuple,
    last_layer: tl.tuple,
    pillars: tl.tensor, rows: tl.tensor, SLOTS: tl.constexpr, INPUTS: tl.constexpr, HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUT_TILE: tl.constexpr, HIDDEN_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr,
    LAYERS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    dtype = result.dtype.element_ty
    pillar = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    size = tl.load(sizes + pillar, pillar < pillars, other=0)
    start = tl.load(starts + pillar, pillar < pillars, other=0)
    column = tl.arange(0, INPUT_TILE)[None, :]
    first_weight, first_bias = _folded_layer(first_layer, 0, INPUTS, INPUTS, HIDDEN, INPUT_TILE, HIDDEN_TILE)
    first_weight = first_weight.to(dtype)
    hidden_max = tl.zeros((BLOCK, HIDDEN_TILE), tl.float32)
    if LAYERS == 2:
        point_weight, bias = _folded_layer(last_layer, 0, HIDDEN, 2 * HIDDEN, OUTPUTS, HIDDEN_TILE, OUTPUT_TILE)
        point_weight = point_weight.to(dtype)
        output_max = tl.full((BLOCK, OUTPUT_TILE), float("-inf"), tl.float32)

    # One slot past the fullest pillar, so that the padded row takes part wherever there is one.
    slots = tl.minimum(tl.max(size) + 1, SLOTS)
    first = 0
    while first < slots:
        for step in tl.static_range(4):  # four loads in flight; repeating the last slot changes no maximum
            slot = tl.minimum(first + step, SLOTS - 1)
            row = tl.minimum(start + slot, rows - 1)
            point = tl.load(features + row * INPUTS + column, (slot < size) & (column < INPUTS), other=0.0)
            hidden = tl.maximum(tl.dot(point.to(dtype), first_weight, input_precision="ieee") + first_bias, 0.0)
            hidden_max = tl.maximum(hidden_max, hidden)
            if LAYERS == 2:
                output_max = tl.maximum(output_max, tl.dot(hidden.to(dtype), point_weight, input_precision="ieee"))
        first += 4

    output = hidden_max
    if LAYERS == 2:
        pillar_weight, _ = _folded_layer(last_layer, HIDDEN, HIDDEN, 2 * HIDDEN, OUTPUTS, HIDDEN_TILE, OUTPUT_TILE)
        shared = tl.dot(hidden_max.to(dtype), pillar_weight.to(dtype), input_precision="ieee")
        output = tl.maximum(output_max + shared + bias, 0.0)
    channel = tl.arange(0, OUTPUT_TILE)[None, :]
    tl.store(result + pillar * OUTPUTS + channel, output.to(dtype), (pillar < pillars) & (channel < OUTPUTS))


def encode_pillars(
    encoder: PillarEncoder,
    features: torch.Tensor,
    starts: torch.Tensor,
    sizes: torch.Tensor,
    slots: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """[pillars, channels] in `dtype`, for an encoder of one or two layers."""
    layers = [layer for layer in encoder.pfn_layers if isinstance(layer, PillarLayer)]
    widths = (features.shape[1], layers[0].linear.out_features, layers[-1].linear.out_features)
    tiles = [max(triton.next_power_of_2(width), 16) for width in widths]  # tl.dot takes no less
    result = torch.empty(len(starts), widths[2], dtype=dtype, device=features.device)
    _encode[(triton.cdiv(len(starts), PILLAR_BLOCK),)](
        features.contiguous(), starts.contiguous(), sizes.contiguous(), result,
        _parameters(layers[0]), _parameters(layers[-1]), len(starts), len(features),
        slots, *widths, *tiles, len(layers), PILLAR_BLOCK, num_warps=1,
    )  # fmt: skip
    return result


def _parameters(layer: PillarLayer) -> tuple[object, ...]:
    norm = layer.norm
    return layer.linear.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps
