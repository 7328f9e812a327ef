"""Sparse convolution as an implicit GEMM: neighbours are gathered straight into the product's tiles."""

from __future__ import annotations

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch.nn import functional

from stagecast.lidar.sparse.modules import SparseConv3d
from stagecast.runtime.backends.pytorch import autocast_dtype

# By output channels: rows and depth of a tile, warps, pipeline stages, unrolling. Tuned on an H100 in fp16.
TILES = {16: (128, 64, 4, 3, 1), 32: (128, 64, 4, 1, 3), 64: (128, 64, 4, 3, 1), 128: (64, 64, 4, 5, 1)}
DEEP_PIPELINE_BYTES = 160 << 10  # of shared memory; with less, three stages are what fits


@triton.jit(do_not_specialize=["input_rows", "output_rows"], do_not_specialize_on_alignment=["table"])
def _implicit_gemm(
    features: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, table: tl.tensor, count: tl.tensor,
    result: tl.tensor, input_rows: tl.tensor, output_rows: tl.tensor, VOLUME: tl.constexpr, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    rows = output_rows if count is None else tl.minimum(tl.load(count), output_rows)
    if tl.program_id(0) * ROWS < rows:
        own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        row, column = own[:, None], (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        # One flat loop with one index a row is the form whose gathers Triton can pipeline.
        for step in tl.range(VOLUME * INPUTS // DEPTH, loop_unroll_factor=UNROLL):
            source = tl.load(table + own * VOLUME + step // (INPUTS // DEPTH), own < rows, other=-1)
            present = (source >= 0) & (source < input_rows)
            channel = step % (INPUTS // DEPTH) * DEPTH + tl.arange(0, DEPTH)
            gathered = tl.load(features + source[:, None] * INPUTS + channel[None, :], present[:, None], other=0.0)
            depth = step * DEPTH + tl.arange(0, DEPTH)[:, None]
            filters = tl.load(weight + column * (VOLUME * INPUTS) + depth, column < OUTPUTS, other=0.0)
            total = tl.dot(gathered, filters, total, input_precision="tf32x3")
        inside = (row < rows) & (column < OUTPUTS)
        if bias is not None:
            total += tl.load(bias + column, column < OUTPUTS)
        if residual is not None:
            total += tl.load(residual + row * OUTPUTS + column, inside).to(tl.float32)
        if RELU:
            total = tl.maximum(total, 0.0)
        tl.store(result + row * OUTPUTS + column, total.to(result.dtype.element_ty), inside)


def implicit_gemm(
    conv: SparseConv3d,
    features: torch.Tensor,
    table: torch.Tensor,
    count: torch.Tensor | None,
    residual: torch.Tensor | None,
    relu: bool,
) -> torch.Tensor:
    dtype, outputs = autocast_dtype(features.device), conv.weight.shape[0]
    weight = _aligned_weight(conv, dtype)
    inputs = weight.shape[-1]
    if inputs > features.shape[1]:
        aligned = features.new_zeros(features.shape[0], inputs, dtype=dtype)
        aligned[:, : features.shape[1]] = features
        features = aligned
    features = features.to(dtype)
    result = features.new_empty(table.shape[0], outputs)
    rows, columns, depth, warps, stages, unroll = _tiling(inputs, outputs, dtype, features.device)
    _implicit_gemm[(-(-table.shape[0] // rows), -(-outputs // columns))](
        features.contiguous(), weight, conv.bias, None if residual is None else residual.contiguous(),
        table.contiguous(), count, result, features.shape[0], table.shape[0],
        table.shape[1], inputs, outputs, relu, rows, columns, depth, unroll,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return result


@cache
def _tiling(inputs: int, outputs: int, dtype: torch.dtype, device: torch.device) -> tuple[int, ...]:
    columns = min(max(triton.next_power_of_2(outputs), 16), max(TILES))
    rows, deepest, warps, stages, unroll = TILES[columns]
    if (
        device.type == "cuda"
        and torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor < DEEP_PIPELINE_BYTES
    ):
        stages = min(stages, 3)
    return rows, columns, math.gcd(inputs, max(deepest * 2 // dtype.itemsize, 16)), warps, stages, unroll


def _aligned_weight(conv: SparseConv3d, dtype: torch.dtype) -> torch.Tensor:
    """The weight with its input channels padded to the 16 that a product needs. Deployed copies never change."""
    known, key = vars(conv).setdefault("_aligned", {}), (dtype, conv.weight.device)
    if key not in known:
        known[key] = functional.pad(conv.weight.detach(), (0, -conv.weight.shape[-1] % 16)).to(dtype).contiguous()
    return known[key]
