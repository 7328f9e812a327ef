"""The Triton kernels of the fused layers. Like `rows_of`, they clamp the rows that a table names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

TILE = 2048  # elements, for the kernels that work row by row
# Queries and keys of a tile, warps, pipeline stages. Tuned on an H100 in fp16.
ATTENTION_TILE = (64, 64, 4, 5)


@triton.jit
def normalized(
    x: tl.tensor, norm: tl.tuple, column: tl.tensor, CHANNELS: tl.constexpr, EPSILON: tl.constexpr
) -> tl.tensor:
    """LayerNorm of each row. `norm` is its weight and bias."""
    centered = tl.where(column < CHANNELS, x - tl.sum(x, 1)[:, None] / CHANNELS, 0.0)
    unit = centered * tl.rsqrt(tl.sum(centered * centered, 1) / CHANNELS + EPSILON)[:, None]
    return unit * tl.load(norm[0] + column, column < CHANNELS, 0.0) + tl.load(norm[1] + column, column < CHANNELS, 0.0)


@triton.jit
def _tile(rows: tl.tensor, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < CHANNELS)


@triton.jit
def _load(values: tl.tensor, row: tl.tensor, column: tl.tensor, inside: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.load(values + row * CHANNELS + column, inside, other=0.0).to(tl.float32)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


def _by_rows(kernel: Any, shape: Sequence[int], *arguments: Any) -> None:
    """Launch a kernel whose last arguments are `rows, CHANNELS, ROWS, COLUMNS`, on tiles of whole rows."""
    rows, channels = shape
    # triton.next_power_of_2 and triton.cdiv would cost the host more time at every launch.
    columns = 1 << (channels - 1).bit_length()
    tile = max(TILE // columns, 1)
    kernel[(-(-rows // tile),)](*arguments, rows, channels, tile, columns)


_row_kernel = triton.jit(do_not_specialize=["rows", "last"], do_not_specialize_on_alignment=["table"])


@_row_kernel
def _add_and_normalize(
    stream: tl.tensor, branch: tl.tensor, table: tl.tensor, normal: tl.tensor, norm: tl.tuple,
    branch_norm: tl.tuple, later_bias: tl.tensor, last: tl.tensor, EPSILON: tl.constexpr, rows: tl.tensor,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = _tile(rows, CHANNELS, ROWS, COLUMNS)
    source = row if table is None else tl.minimum(tl.load(table + row, row < rows, other=0), last)
    total = _load(branch, source, column, inside, CHANNELS)
    if branch_norm is not None:
        total = normalized(total, branch_norm, column, CHANNELS, EPSILON)
    total += _load(stream, row, column, inside, CHANNELS)
    tl.store(normal + row * CHANNELS + column, normalized(total, norm, column, CHANNELS, EPSILON), inside)
    if later_bias is not None:
        total += _load(later_bias, 0, column, column < CHANNELS, CHANNELS)
    tl.store(stream + row * CHANNELS + column, total, inside)


def add_and_normalize(
    stream: torch.Tensor,
    branch: torch.Tensor,
    norm: nn.LayerNorm,
    branch_norm: nn.LayerNorm | None = None,
    table: torch.Tensor | None = None,
    later_bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`norm(total)`, with `total = stream + branch_norm(branch[table])`. `stream` becomes `total + later_bias`."""
    normal = torch.empty_like(stream)
    norms = (norm.weight, norm.bias), branch_norm and (branch_norm.weight, branch_norm.bias)
    last = branch.shape[0] - 1
    _by_rows(_add_and_normalize, stream.shape, stream, branch, table, normal, *norms, later_bias, last, norm.eps)
    return normal


@_row_kernel
def _embed(
    features: tl.tensor, weight: tl.tensor, bias: tl.tensor, result: tl.tensor, INPUTS: tl.constexpr, rows: tl.tensor,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = _tile(rows, CHANNELS, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32) + _load(bias, 0, column, column < CHANNELS, CHANNELS)
    for feature in tl.static_range(INPUTS):
        factor = _load(weight, column, feature, column < CHANNELS, INPUTS)
        total += _load(features, row, feature, row < rows, INPUTS) * factor
    tl.store(result + row * CHANNELS + column, gelu(total), inside)


def embed(features: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`gelu(linear(features, weight, bias))` for a few features. They are coordinates, so it multiplies in fp32."""
    result = features.new_empty(features.shape[0], weight.shape[0], dtype=dtype)
    _by_rows(_embed, result.shape, features, weight, bias, result, features.shape[1])
    return result


@_row_kernel
def _classify(
    logits: tl.tensor, labels: tl.tensor, shares: tl.tensor, rows: tl.tensor, CHANNELS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = _tile(rows, CHANNELS, ROWS, COLUMNS)
    values = tl.where(column < CHANNELS, _load(logits, row, column, inside, CHANNELS), -float("inf"))
    largest = tl.max(values, 1, keep_dims=True)
    # The first of the largest, as in torch.
    label = tl.min(tl.where(values < largest, CHANNELS - 1, column), 1, keep_dims=True)
    tl.store(labels + row, label, row < rows)
    weights = tl.exp(values - largest)
    tl.store(shares + row * CHANNELS + column, weights / tl.sum(weights, 1, keep_dims=True), inside)


def classify(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's argmax, and its softmax in fp32."""
    labels = logits.new_empty(logits.shape[0], dtype=torch.int64)
    shares = torch.empty_like(logits, dtype=torch.float32)
    _by_rows(_classify, logits.shape, logits, labels, shares)
    return labels, shares


@_row_kernel
def _pool(
    values: tl.tensor, table: tl.tensor, scale: tl.tensor, shift: tl.tensor, result: tl.tensor, last: tl.tensor,
    CHILDREN: tl.constexpr, rows: tl.tensor, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = _tile(rows, CHANNELS, ROWS, COLUMNS)
    largest = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
    for child in tl.static_range(CHILDREN):
        source = tl.minimum(tl.load(table + row * CHILDREN + child, row < rows, other=0), last)
        largest = tl.maximum(largest, _load(values, source, column, inside, CHANNELS))
    largest *= _load(scale, 0, column, column < CHANNELS, CHANNELS)
    largest += _load(shift, 0, column, column < CHANNELS, CHANNELS)
    tl.store(result + row * CHANNELS + column, gelu(largest), inside)


def pool(values: torch.Tensor, children: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    """`gelu(values[children].amax(1) * scale + shift)`."""
    result = values.new_empty(children.shape[0], values.shape[1])
    _by_rows(_pool, result.shape, values, children, scale, shift, result, values.shape[0] - 1, children.shape[1])
    return result


@_row_kernel
def _unpool(
    coarse: tl.tensor, table: tl.tensor, fine: tl.tensor, skipped: tl.tensor, last: tl.tensor, rows: tl.tensor,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = _tile(rows, CHANNELS, ROWS, COLUMNS)
    source = tl.minimum(tl.load(table + row, row < rows, other=0), last)
    raised = gelu(_load(coarse, source, column, inside, CHANNELS))
    own = gelu(_load(fine, row, column, inside, CHANNELS))
    tl.store(fine + row * CHANNELS + column, raised + own, inside)
    if skipped is not None:
        tl.store(skipped + row * CHANNELS + column, own, inside)


def unpool(
    coarse: torch.Tensor, parents: torch.Tensor, fine: torch.Tensor, skipped: torch.Tensor | None
) -> torch.Tensor:
    """`gelu(coarse[parents]) + gelu(fine)`, written over `fine`. `skipped` gets the second term."""
    _by_rows(_unpool, fine.shape, coarse, parents, fine, skipped, coarse.shape[0] - 1)
    return fine


@triton.jit(do_not_specialize=["size", "last"], do_not_specialize_on_alignment=["windows"])
def _window_attention(
    qkv: tl.tensor, windows: tl.tensor, voxels: tl.tensor, result: tl.tensor, size: tl.tensor, last: tl.tensor,
    SCALE: tl.constexpr, CHANNELS: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, FULL_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Softmax by a running maximum, in base 2. `FULL_SIZE` is `size` where that fills whole tiles, or else None."""
    RAGGED: tl.constexpr = FULL_SIZE is None
    first = tl.program_id(2) * size
    if first >= tl.load(voxels):
        return
    column = (tl.program_id(1) * HEAD + tl.arange(0, WIDTH))[None, :]
    is_column = (tl.arange(0, WIDTH) < HEAD)[None, :]
    slot = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES))[:, None]
    own = tl.minimum(tl.load(windows + first + slot, slot < size, other=0), last)
    query = tl.load(qkv + own * (3 * CHANNELS) + column, is_column, other=0.0)
    running_max = tl.full((QUERIES,), -float("inf"), tl.float32)
    denominator = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in tl.range(0, size if RAGGED else FULL_SIZE, KEYS):
        other = start + tl.arange(0, KEYS)
        rows = tl.load(windows + first + other, other < size, other=0) if RAGGED else tl.load(windows + first + other)
        place = qkv + tl.minimum(rows, last)[:, None] * (3 * CHANNELS) + column
        logits = tl.dot(query, tl.trans(tl.load(place + CHANNELS, is_column, other=0.0)), input_precision="tf32x3")
        if RAGGED:
            logits = tl.where((other < size)[None, :], logits, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(logits, 1) * SCALE)
        weights = tl.exp2(logits * SCALE - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)  # of what was summed under the old maximum
        value = tl.load(place + 2 * CHANNELS, is_column, other=0.0)
        total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None], input_precision="tf32x3")
        running_max = new_max
        denominator = denominator * rescale + tl.sum(weights, 1)
    tl.store(result + (first + slot) * CHANNELS + column, total / denominator[:, None], (slot < size) & is_column)


def window_attention(qkv: torch.Tensor, windows: torch.Tensor, head_size: int, voxels: torch.Tensor) -> torch.Tensor:
    """The result for each slot of one curve's `windows`. Those that start past `voxels` are left unwritten."""
    count, size = windows.shape
    channels = qkv.shape[1] // 3
    queries, keys, warps, stages = ATTENTION_TILE
    result = qkv.new_empty(count * size, channels)
    # A single window is as long as its level. One kernel serves all those lengths, so that none waits for the compiler.
    full_size = size if count > 1 and size % keys == 0 else None
    scale = math.log2(math.e) / head_size**0.5  # attention's own, times the factor from exp to exp2
    width = max(triton.next_power_of_2(head_size), 16)
    _window_attention[(-(-size // queries), channels // head_size, count)](
        qkv, windows.contiguous(), voxels, result, size, qkv.shape[0] - 1, scale, channels, head_size, width, queries,
        keys, full_size, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return result
