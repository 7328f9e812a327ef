"""Grouping a neighbour table's rows into tiles that lack the same neighbours.

A LiDAR sees surfaces, so a voxel has about a quarter of its 27 neighbours. A product can skip an offset only if no
row of its tile has a neighbour there. In the table's own order that is rare. Once similar rows share a tile, it holds
for more than half of the offsets.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

VOLUME = tl.constexpr(27)
PADDED_VOLUME = tl.constexpr(32)  # Triton's ranges are powers of two
TILE_ROWS = 128


class Tiles(NamedTuple):
    order: torch.Tensor  # [rows], the table's row at each place of the tiles
    sources: torch.Tensor  # [tiles, 27, rows of a tile], the table's columns that a tile uses, moved to the front
    offsets: torch.Tensor  # [tiles, 27], which columns those are
    lengths: torch.Tensor  # [tiles], and how many

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> Tiles:
        tiles = triton.cdiv(rows, TILE_ROWS)
        shapes = [(tiles, VOLUME.value, TILE_ROWS), (tiles, VOLUME.value), (tiles,)]
        order = torch.empty(rows, dtype=torch.int64, device=device)
        return cls(order, *(order.new_empty(shape, dtype=torch.int32) for shape in shapes))


def _offsets_at(**sides: int) -> int:
    """A mask of the offsets that lie on these sides of the 3 x 3 x 3 cube."""
    places = (dict(zip("xyz", place, strict=True)) for place in itertools.product(range(3), repeat=3))
    return sum(1 << number for number, place in enumerate(places) if sides.items() <= place.items())


# The cube's faces, then the edges of its top and bottom. Rows are sorted by which of them hold any neighbour.
_FACES = [_offsets_at(**{axis: side}) for axis in "zyx" for side in (0, 2)]
_EDGES = [_offsets_at(**{axis: side}, z=z) for z in (0, 2) for axis in "yx" for side in (0, 2)]
PARTS = (*_FACES, *_EDGES)


@triton.jit(do_not_specialize=["total"], do_not_specialize_on_alignment=["table"])
def _sort_keys(
    table: tl.tensor, count: tl.tensor, keys: tl.tensor, total: tl.tensor, PARTS: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """The fullest rows come first, so that the product's slowest tiles start first."""
    rows = total if count is None else tl.minimum(tl.load(count), total)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    offset = tl.arange(0, PADDED_VOLUME)[None, :]
    source = tl.load(table + row[:, None] * VOLUME + offset, (row < rows)[:, None] & (offset < VOLUME), other=-1)
    present = tl.sum((source >= 0).to(tl.int32) << offset, 1)
    # A row lies across a warp's threads, so each of them tests one part. In a loop, each would test them all.
    part = tl.zeros((1, PADDED_VOLUME), tl.int32)
    for number in tl.static_range(len(PARTS)):
        part = tl.where(offset == len(PARTS) - 1 - number, PARTS[number], part)
    is_empty = ((present[:, None] & part) == 0) & (offset < len(PARTS))
    key = tl.sum(is_empty.to(tl.int32) << offset, 1)
    tl.store(keys + row, key, row < total)


@triton.jit(do_not_specialize=["total"], do_not_specialize_on_alignment=["table"])
def _pack(
    table: tl.tensor, count: tl.tensor, order: tl.tensor, sources: tl.tensor, offsets: tl.tensor, lengths: tl.tensor,
    total: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Fill one tile's `sources`, `offsets` and `lengths`, as Tiles describes them."""
    rows = total if count is None else tl.minimum(tl.load(count), total)
    tile = tl.program_id(0)
    slot = tl.arange(0, ROWS)[:, None]
    offset = tl.arange(0, PADDED_VOLUME)
    if tile * ROWS < rows:
        is_real = tile * ROWS + slot < rows
        row = tl.load(order + tile * ROWS + slot, is_real, other=0)
        source = tl.load(table + row * VOLUME + offset[None, :], is_real & (offset < VOLUME)[None, :], other=-1)
        used = (tl.max(source, 0) >= 0).to(tl.int32)
        place = tile * VOLUME + tl.cumsum(used, 0) - 1
        tl.store(sources + place[None, :] * ROWS + slot, source, (used > 0)[None, :])
        tl.store(offsets + place, offset, used > 0)
        tl.store(lengths + tile, tl.sum(used))


def group_into_tiles(table: torch.Tensor, count: torch.Tensor | None, out: Tiles | None = None) -> Tiles:
    """For a table of 27 columns. Its rows past `count` stay last, since they look empty and the sort is stable."""
    table = table.contiguous()
    total = table.shape[0]
    tiles = out or Tiles.empty(total, table.device)
    programs = (triton.cdiv(total, TILE_ROWS),)
    keys = table.new_empty(total, dtype=torch.int16)
    _sort_keys[programs](table, count, keys, total, PARTS, TILE_ROWS)
    torch.sort(keys, stable=True, out=(torch.empty_like(keys), tiles.order))
    _pack[programs](table, count, *tiles, total, TILE_ROWS)
    return tiles
