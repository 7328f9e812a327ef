"""The cells of a bird's-eye map that points can reach, as rows, and the tables that convolve them.

A cell is reached if its receptive field holds a point. Every other cell has the value that it has for an empty canvas.
That value depends only on the distance to the border, within a margin, and on the cell's place within the network's
total stride, the period. So a small empty map, the stand-in, has all such values. Its cells are the first rows, and
the reached cells follow.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

CELL_BLOCK, PATCH = 1024, 32


class Plane(NamedTuple):
    """A map's size, and what its empty stand-in keeps of each axis: both margins, and one period between them."""

    height: int
    width: int
    margin: int
    period: int

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The map's height and width, and the stand-in's."""
        kept = 2 * self.margin + self.period
        return self.height, self.width, min(self.height, kept), min(self.width, kept)

    def scaled(self, up: int = 1, down: int = 1) -> Plane:
        return Plane(*(size * up // down for size in self))


class Reach(NamedTuple):
    """The reached cells of one map, and the rows that hold their features."""

    plane: Plane
    reached: torch.Tensor  # [y, x] flags
    cell_rows: torch.Tensor | None  # [y * x], each cell's row; None for the canvas, whose rows are its cells
    row_cells: torch.Tensor  # [capacity], each row's cell; unwritten for the stand-in's rows
    total: torch.Tensor  # the number of rows in use


@triton.jit
def _find_occupied(
    canvas: tl.tensor, occupied: tl.tensor, CELLS: tl.constexpr, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column = tl.arange(0, COLUMNS)[None, :]
    values = tl.load(canvas + cell[:, None] * CHANNELS + column, (cell < CELLS)[:, None] & (column < CHANNELS), 0.0)
    tl.store(occupied + cell, tl.max(tl.where(values == 0, 0, 1), 1), cell < CELLS)


@triton.jit
def _any_near(
    line: tl.tensor, place: tl.tensor, inside: tl.tensor, STEP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tensor:
    """Whether any flag is set along one axis, from `radius` before an output's own inputs to `radius` after."""
    up: tl.constexpr = WINDOW[0]
    down: tl.constexpr = WINDOW[1]
    radius: tl.constexpr = WINDOW[2]
    found = tl.zeros(inside.shape, tl.int8)
    for shift in tl.static_range(-radius, down + radius):
        other = place * down // up + shift
        found |= tl.load(line + other * STEP, inside & (other >= 0) & (other < SIZE), other=0)
    return found


@triton.jit
def _spread_across(
    source: tl.tensor, result: tl.tensor, SOURCE: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = cell < SOURCE[0] * WIDTH
    found = _any_near(source + cell // WIDTH * SOURCE[1], cell % WIDTH, inside, 1, SOURCE[1], WINDOW)
    tl.store(result + cell, found, inside)


@triton.jit
def _stand_in(place: tl.tensor, SIZE: tl.constexpr, KEPT: tl.constexpr, MARGIN: tl.constexpr, PERIOD: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """Along one axis, the place in the stand-in that has the value of this place in an empty map."""
    from_start = tl.where(place < MARGIN, place, MARGIN + place % PERIOD)
    return tl.where(place >= SIZE - MARGIN, place - (SIZE - KEPT), from_start)


@triton.jit
def _spread_down_and_number(
    source: tl.tensor, reached: tl.tensor, cell_rows: tl.tensor, row_cells: tl.tensor, count: tl.tensor,
    SOURCE_HEIGHT: tl.constexpr, SIZES: tl.constexpr, MARGIN: tl.constexpr, PERIOD: tl.constexpr, WINDOW: tl.constexpr,
    PATCH: tl.constexpr,
) -> None:  # fmt: skip
    """Spread along y, and give each reached cell a row. Patches take rows in no fixed order, which changes no value."""
    index = tl.arange(0, PATCH * PATCH)
    y, x = tl.program_id(0) * PATCH + index // PATCH, tl.program_id(1) * PATCH + index % PATCH
    cell = y * SIZES[1] + x
    inside = (y < SIZES[0]) & (x < SIZES[1])
    found = _any_near(source + x, y, inside, SIZES[1], SOURCE_HEIGHT, WINDOW).to(tl.int32)
    row = tl.atomic_add(count, tl.sum(found), sem="relaxed") + tl.cumsum(found, 0) - 1
    empty_row = _stand_in(y, SIZES[0], SIZES[2], MARGIN, PERIOD) * SIZES[3]
    empty_row += _stand_in(x, SIZES[1], SIZES[3], MARGIN, PERIOD)
    tl.store(reached + cell, found, inside)
    tl.store(cell_rows + cell, tl.where(found > 0, row, empty_row), inside)
    tl.store(row_cells + row, cell, found > 0)


@triton.jit
def _fill_table(
    row_cells: tl.tensor, count: tl.tensor, cell_rows: tl.tensor, table: tl.tensor, FIRST_ROW: tl.constexpr,
    TARGET: tl.constexpr, SOURCE: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr,
    UP: tl.constexpr, TABLE_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """TARGET and SOURCE are `Plane.sizes`. A row of the stand-in reads the source's stand-in."""
    pairs = tl.load(count) * (KERNEL * KERNEL)
    if tl.program_id(0) * BLOCK < pairs:
        pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        row, offset = pair // (KERNEL * KERNEL), pair % (KERNEL * KERNEL)
        is_real = row >= TARGET[2] * TARGET[3]
        cell = tl.load(row_cells + row, is_real & (pair < pairs), other=0)
        y = tl.where(is_real, cell // TARGET[1], row // TARGET[3]) * STRIDE - PADDING + offset // KERNEL
        x = tl.where(is_real, cell % TARGET[1], row % TARGET[3]) * STRIDE - PADDING + offset % KERNEL
        height, width = tl.where(is_real, SOURCE[0], SOURCE[2]), tl.where(is_real, SOURCE[1], SOURCE[3])
        inside = (y >= 0) & (y < height * UP) & (x >= 0) & (x < width * UP)
        source = y // UP * width + x // UP
        if cell_rows is None:
            inside &= is_real
        else:
            source = tl.where(is_real, tl.load(cell_rows + source, inside & is_real, other=0), source)
        source = FIRST_ROW + (source * UP + y % UP) * UP + x % UP
        tl.store(table + row * TABLE_STRIDE + offset, tl.where(inside, source, -1), pair < pairs)


def occupied_cells(canvas: torch.Tensor, plane: Plane) -> Reach:
    """Of a contiguous canvas of [y * x, channels]."""
    cells, channels = canvas.shape
    columns = triton.next_power_of_2(channels)
    occupied = canvas.new_empty(plane.height, plane.width, dtype=torch.int8)
    block = max(8192 // columns, 1)
    _find_occupied[(triton.cdiv(cells, block),)](canvas, occupied, cells, channels, columns, block)
    nothing = occupied[:0, 0]
    return Reach(plane, occupied, None, nothing, nothing)


def spread(source: Reach, plane: Plane, radius: int) -> Reach:
    """The cells of `plane` that lie within `radius` of the source's, counted in the source's cells."""
    sizes = plane.sizes
    height, width, stand_in_height, stand_in_width = sizes
    stand_in_rows = stand_in_height * stand_in_width
    up = max(height // source.plane.height, 1)
    down = max(source.plane.height // height, 1)
    window = (up, down, radius)
    across = source.reached.new_empty(source.plane.height, width)
    reached = source.reached.new_empty(height, width)
    count = reached.new_full((1,), stand_in_rows, dtype=torch.int32)
    cell_rows = count.new_empty(height * width)
    row_cells = count.new_empty(height * width + stand_in_rows)
    _spread_across[(triton.cdiv(across.numel(), CELL_BLOCK),)](
        source.reached, across, source.plane.sizes, width, window, CELL_BLOCK, num_warps=8
    )
    _spread_down_and_number[(triton.cdiv(height, PATCH), triton.cdiv(width, PATCH))](
        across, reached, cell_rows, row_cells, count, source.plane.height, sizes, plane.margin, plane.period, window,
        PATCH, num_warps=8,
    )  # fmt: skip
    return Reach(plane, reached, cell_rows, row_cells, count)


def window_table(
    source: Reach,
    target: Reach,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    up: int = 1,
    first_row: int = 0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each of the target's rows, the source's rows under a convolution's window, or -1.

    With `up`, each of the source's cells is `up` x `up` finer ones, in consecutive rows. Rows start at `first_row`.
    """
    table = target.row_cells.new_empty(len(target.row_cells), kernel**2) if out is None else out
    _fill_table[(triton.cdiv(table.numel(), CELL_BLOCK),)](
        target.row_cells, target.total, source.cell_rows, table, first_row, target.plane.sizes, source.plane.sizes,
        kernel, stride, padding, up, table.stride(0), CELL_BLOCK, num_warps=8,
    )  # fmt: skip
    return table
