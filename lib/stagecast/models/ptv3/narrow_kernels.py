"""A block's Linear layers and norms as two kernels, one before the attention and one after.

With few channels, memory traffic limits those layers' speed. Here a row stays in registers from one to the next.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import nn

from stagecast.models.ptv3.kernels import gelu, normalized

Affine = tuple[torch.Tensor, torch.Tensor]  # a Linear layer's weight, contiguous as [out, in], and its bias

# By the bytes of a row: rows of a tile, outputs at a time, warps, pipeline stages. Tuned on an H100 in fp16.
TILES = {64: (128, 32, 4, 1), 128: (64, 64, 4, 1), 256: (64, 64, 4, 1)}


def is_narrow(x: torch.Tensor) -> bool:
    return x.shape[1] * x.element_size() in TILES


@triton.jit
def _linear(x: tl.tensor, layer: tl.tuple, output: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    weight = tl.load(layer[0] + output * INPUTS + tl.arange(0, INPUTS)[:, None])
    return tl.dot(x, weight, input_precision="tf32x3") + tl.load(layer[1] + output).to(tl.float32)


@triton.jit
def _quick_gelu(x: tl.tensor) -> tl.tensor:
    """The tanh form, which is within 0.0005 of GELU, less than half precision rounds."""
    return x / (1 + tl.exp2(x * (-2.302208198 - 0.102943240 * x * x)))


@triton.jit(do_not_specialize=["rows"])
def _before_attention(
    stream: tl.tensor, encoding: tl.tensor, result: tl.tensor, encoding_norm: tl.tuple,
    norm: tl.tuple, qkv: tl.tuple, rows: tl.tensor, EPSILON: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, CHANNELS)[None, :]
    place = row * CHANNELS + column
    total = tl.load(encoding + place, row < rows, other=0.0).to(tl.float32)
    total = normalized(total, encoding_norm, column, CHANNELS, EPSILON)
    total += tl.load(stream + place, row < rows, other=0.0).to(tl.float32)
    tl.store(stream + place, total, row < rows)
    normal = normalized(total, norm, column, CHANNELS, EPSILON).to(stream.dtype.element_ty)
    for first in range(0, 3 * CHANNELS, CHUNK):
        output = first + tl.arange(0, CHUNK)[None, :]
        tl.store(result + row * (3 * CHANNELS) + output, _linear(normal, qkv, output, CHANNELS), row < rows)


@triton.jit(do_not_specialize=["rows", "last"], do_not_specialize_on_alignment=["places"])
def _after_attention(
    stream: tl.tensor, attended: tl.tensor, places: tl.tensor, projection: tl.tuple, norm: tl.tuple, fc1: tl.tuple,
    fc2: tl.tuple, last: tl.tensor, HIDDEN: tl.constexpr, rows: tl.tensor, EPSILON: tl.constexpr,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    dtype = stream.dtype.element_ty
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, CHANNELS)[None, :]
    source = tl.minimum(tl.load(places + row, row < rows, other=0), last)
    total = _linear(tl.load(attended + source * CHANNELS + column), projection, column, CHANNELS)
    total += tl.load(stream + row * CHANNELS + column, row < rows, other=0.0).to(tl.float32)
    normal = normalized(total, norm, column, CHANNELS, EPSILON).to(dtype)
    total += tl.load(fc2[1] + column).to(tl.float32)
    for first in range(0, HIDDEN, CHUNK):
        unit = first + tl.arange(0, CHUNK)
        hidden = _linear(normal, fc1, unit[None, :], CHANNELS)
        hidden = gelu(hidden) if dtype == tl.float32 else _quick_gelu(hidden)
        weight = tl.load(fc2[0] + column * HIDDEN + unit[:, None])
        total = tl.dot(hidden.to(dtype), weight, total, input_precision="tf32x3")
    tl.store(stream + row * CHANNELS + column, total, row < rows)


def before_attention(
    stream: torch.Tensor, encoding: torch.Tensor, encoding_norm: nn.LayerNorm, norm: nn.LayerNorm, qkv: Affine
) -> torch.Tensor:
    """Add `encoding_norm(encoding)` to `stream`, and return `qkv(norm(stream))`."""
    result = stream.new_empty(len(stream), len(qkv[0]))
    norms = (encoding_norm.weight, encoding_norm.bias), (norm.weight, norm.bias)
    _launch(_before_attention, norm.eps, stream, encoding, result, *norms, qkv)
    return result


def after_attention(
    stream: torch.Tensor,
    attended: torch.Tensor,
    places: torch.Tensor,
    projection: Affine,
    norm: nn.LayerNorm,
    fc1: Affine,
    fc2: Affine,
) -> None:
    """Add `projection(attended[places])` to `stream`, and then `fc2(gelu(fc1(norm(stream))))`."""
    layers = projection, (norm.weight, norm.bias), fc1, fc2
    _launch(_after_attention, norm.eps, stream, attended, places, *layers, len(attended) - 1, len(fc1[0]))


def _launch(kernel: triton.JITFunction, epsilon: float, stream: torch.Tensor, *arguments: object) -> None:
    rows, channels = stream.shape
    tile, chunk, warps, stages = TILES[channels * stream.element_size()]
    kernel[(-(-rows // tile),)](
        stream, *arguments, rows, epsilon, channels, tile, min(chunk, channels), num_warps=warps, num_stages=stages
    )
