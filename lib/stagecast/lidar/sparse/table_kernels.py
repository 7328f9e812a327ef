"""Layout.build on the GPU: fixed shapes, no wait for the host, and the same tables as the eager form.

A voxel's key is the index of its cell, and its rank is its place among the keys in ascending order (see
occupancy.py). Table rows past a level's count are left unwritten.

If any indices lie outside the grid, the input's count is minus their number: the kernels then have no rows to work
on, and the pipeline refuses the frame when the counts reach the host.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl

from stagecast.lidar.occupancy import Occupancy, occupy, rank_of
from stagecast.lidar.sparse.modules import INPUT_LEVEL, Level, level_after
from stagecast.lidar.sparse.tables import Geometry, Shape
from stagecast.runtime.backends.branches import start_beside

if TYPE_CHECKING:
    from stagecast.lidar.sparse.layout import Layout

VOXEL_BLOCK, PAIR_BLOCK = 256, 1024
_POINTWISE = Geometry((1, 1, 1), (1, 1, 1), (0, 0, 0), (1, 1, 1), submanifold=True)


class _Voxels(NamedTuple):
    keys: torch.Tensor
    total: torch.Tensor
    occupancy: Occupancy
    rows: torch.Tensor | None  # by rank; None where rows are in ascending order already


@triton.jit
def _place_inputs(
    indices: tl.tensor, count: tl.tensor, keys: tl.tensor, bits: tl.tensor, before: tl.tensor, rows: tl.tensor,
    outside_count: tl.tensor, checked_count: tl.tensor, total: tl.tensor, SHAPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Run twice: to set the bits and then, given `rows`, to note which row each rank is."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = row < tl.minimum(tl.load(count), total)
    inside = present & (tl.load(indices + row * 4, present, other=0) == 0)
    key = tl.zeros((BLOCK,), tl.int32)
    for axis in tl.static_range(3):
        place = tl.load(indices + row * 4 + 1 + axis, present, other=0)
        inside &= (place >= 0) & (place < SHAPE[axis])
        key = key * SHAPE[axis] + place.to(tl.int32)
    if rows is None:
        occupy(bits, key, inside)
        tl.store(keys + row, tl.where(inside, key, 0), present)
        outside = tl.sum((present & ~inside).to(tl.int32))
        tl.atomic_add(outside_count, outside, outside > 0, sem="relaxed")
    else:
        tl.store(rows + rank_of(bits, before, key, inside), row, inside)
        outside = tl.load(outside_count)
        tl.store(checked_count, tl.where(outside > 0, -outside, tl.load(count)), tl.program_id(0) == 0)


@triton.jit
def _along(value: tl.tensor, SHAPE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """One coordinate of a row-major index."""
    if AXIS == 0:
        return value // (SHAPE[1] * SHAPE[2])
    elif AXIS == 1:
        return value // SHAPE[2] % SHAPE[1]
    else:
        return value % SHAPE[2]


@triton.jit
def _spread(
    keys: tl.tensor, count: tl.tensor, bits: tl.tensor, before: tl.tensor, output_keys: tl.tensor, total: tl.tensor,
    capacity: tl.tensor, SHAPE: tl.constexpr, OUTPUT: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr,
    PADDING: tl.constexpr, DILATION: tl.constexpr, REACH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Visit each output that an input reaches. Run twice: to set the bits, and to list the keys by rank."""
    fan_out: tl.constexpr = REACH[0] * REACH[1] * REACH[2]
    pairs = tl.minimum(tl.load(count), total) * fan_out
    if tl.program_id(0) * BLOCK < pairs:
        pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        reached = pair < pairs
        source = tl.load(keys + pair // fan_out, reached, other=0)
        key = tl.zeros((BLOCK,), tl.int32)
        for axis in tl.static_range(3):
            padded = _along(source, SHAPE, axis) + PADDING[axis]
            place = padded // STRIDE[axis] - _along(pair % fan_out, REACH, axis)
            gap = padded - place * STRIDE[axis]
            reached &= (place >= 0) & (place < OUTPUT[axis])
            reached &= (gap % DILATION[axis] == 0) & (gap < KERNEL[axis] * DILATION[axis])
            key = key * OUTPUT[axis] + place
        if output_keys is None:
            occupy(bits, key, reached)
        else:
            rank = rank_of(bits, before, key, reached)
            tl.store(output_keys + rank, key, reached & (rank < capacity))


@triton.jit
def _fill_table(
    output_keys: tl.tensor, count: tl.tensor, bits: tl.tensor, before: tl.tensor, rows: tl.tensor, table: tl.tensor,
    total: tl.tensor, input_total: tl.tensor, SHAPE: tl.constexpr, OUTPUT: tl.constexpr, KERNEL: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Without `output_keys`, the outputs are all the grid's cells."""
    volume: tl.constexpr = KERNEL[0] * KERNEL[1] * KERNEL[2]
    pairs = total * volume
    if output_keys is not None:
        pairs = tl.minimum(tl.load(count), total) * volume
    if tl.program_id(0) * BLOCK < pairs:
        pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = pair < pairs
        target = pair // volume
        if output_keys is not None:
            target = tl.load(output_keys + target, inside, other=0)
        key = tl.zeros((BLOCK,), tl.int32)
        for axis in tl.static_range(3):
            place = _along(target, OUTPUT, axis) * STRIDE[axis] - PADDING[axis]
            place += _along(pair % volume, KERNEL, axis) * DILATION[axis]
            inside &= (place >= 0) & (place < SHAPE[axis])
            key = key * SHAPE[axis] + place
        row = rank_of(bits, before, key, inside)
        row = tl.where(row < input_total, row, -1)
        if rows is not None:
            row = tl.load(rows + row, row >= 0, other=-1)
        tl.store(table + pair, row, pair < pairs)


def build_tables(layout: Layout, indices: torch.Tensor, count: torch.Tensor | None) -> dict[str, torch.Tensor]:
    """In a recording, only the input level's count and submanifold tables are ready when this returns.

    The others are a chain of small kernels, which is left on a branch so that it runs beside the first convolutions.
    """
    levels: dict[Level, _Voxels] = {}
    early = [use for use in layout.convolutions if level_after(*use) == INPUT_LEVEL]

    def table_of(level: Level, geometry: Geometry) -> torch.Tensor:
        target = level_after(level, geometry)
        shape = layout.shape(level)
        if target not in levels:
            levels[target] = _output_voxels(levels[level], shape, geometry, layout.limits[target])
        return _table(levels[level], shape, geometry, levels[target])

    def input_tables() -> dict[str, torch.Tensor]:
        levels[INPUT_LEVEL] = _input_voxels(indices, count, layout.input_shape)
        return {layout.convolutions[use]: table_of(*use) for use in early}

    def later_tables() -> dict[str, torch.Tensor]:
        built = {name: table_of(*use) for use, name in layout.convolutions.items() if use not in early}
        for level, name in layout.dense.items():
            built[name] = _table(levels[level], layout.shape(level), _POINTWISE, None).view(-1)
        return built

    # The first part is a branch too. Its memory is freed on return, and the main stream would reuse its own at once.
    first = start_beside(input_tables, indices.device)
    later = start_beside(later_tables, indices.device)
    counts = {layout.count(level): voxels.total for level, voxels in levels.items()}
    return first.wait() | later.pending | counts


def _input_voxels(indices: torch.Tensor, count: torch.Tensor | None, shape: Shape) -> _Voxels:
    total = len(indices)
    indices = indices.contiguous()
    count = indices.new_full((1,), total, dtype=torch.int32) if count is None else count.int().view(1)
    occupancy = Occupancy.empty(math.prod(shape), indices.device)
    keys = count.new_empty(total)
    rows = count.new_empty(total)
    outside_count = count.new_zeros(1)
    checked_count = count.new_empty(1)
    place = _place_inputs[(triton.cdiv(total, VOXEL_BLOCK),)]
    inputs = (indices, count, keys, occupancy.bits, occupancy.before)
    place(*inputs, None, outside_count, checked_count, total, shape, VOXEL_BLOCK)
    occupancy.rank()
    place(*inputs, rows, outside_count, checked_count, total, shape, VOXEL_BLOCK)
    return _Voxels(keys, checked_count, occupancy, rows)


def _geometry_arguments(shape: Shape, geometry: Geometry) -> tuple[Shape, ...]:
    return shape, geometry.output_shape(shape), geometry.kernel, geometry.stride, geometry.padding, geometry.dilation


def _output_voxels(source: _Voxels, shape: Shape, geometry: Geometry, limit: int) -> _Voxels:
    pairs = len(source.keys) * math.prod(geometry.reach)
    keys = source.keys.new_empty(min(limit, pairs))
    occupancy = Occupancy.empty(math.prod(geometry.output_shape(shape)), keys.device)
    spread = _spread[(triton.cdiv(pairs, PAIR_BLOCK),)]
    sizes = (len(source.keys), len(keys), *_geometry_arguments(shape, geometry), geometry.reach, PAIR_BLOCK)
    inputs = (source.keys, source.total, occupancy.bits, occupancy.before)
    spread(*inputs, None, *sizes, num_warps=8)
    occupancy.rank()
    spread(*inputs, keys, *sizes, num_warps=8)
    return _Voxels(keys, occupancy.total, occupancy, None)


def _table(source: _Voxels, shape: Shape, geometry: Geometry, target: _Voxels | None) -> torch.Tensor:
    """Without `target`, it has a row for each cell of the grid."""
    table = source.keys.new_empty(len(target.keys) if target else math.prod(shape), geometry.volume)
    output_keys, count = (target.keys, target.total) if target else (None, None)
    _fill_table[(triton.cdiv(table.numel(), PAIR_BLOCK),)](
        output_keys, count, source.occupancy.bits, source.occupancy.before, source.rows, table,
        len(table), len(source.keys), *_geometry_arguments(shape, geometry), PAIR_BLOCK, num_warps=8,
    )  # fmt: skip
    return table
