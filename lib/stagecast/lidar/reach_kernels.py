"""The cells of a bird's-eye map that points can reach, as rows, and the tables that convolve them.

Every other cell holds what it holds for an empty canvas. That differs only near the border and with the cell's
place within the network's stride, so a small empty map has all such values. Its cells are the first rows.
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
    plane: Plane
    reached: torch.Tensor  # [y, x]
    cell_rows: torch.Tensor | None  # [y * x]; None for the canvas, whose rows are its cells
    row_cells: torch.Tensor  # [capacity], unwritten for the stand-in's rows
    total: torch.Tensor  # of rows


@triton.jit
def _find_occupied(
    canvas: tl.tensor, occupied: tl.tensor, CELLS: tl.constexpr, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    cell, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, COLUMNS)[None, :]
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
    from_start = tl.where(place < MARGIN, place, MARGIN + place % PERIOD)
    return tl.where(place >= SIZE - MARGIN, place - (SIZE - KEPT), from_start)


@triton.jit
def _spread_down_and_number(
    source: tl.tensor, reached: tl.tensor, cell_rows: tl.tensor, row_cells: tl.tensor, count: tl.tensor,
    SOURCE_HEIGHT: tl.constexpr, SIZES: tl.constexpr, MARGIN: tl.constexpr, PERIOD: tl.constexpr, WINDOW: tl.constexpr,
    PATCH: tl.constexpr,
) -> None:  # fmt: skip
    """Patches take their rows in no fixed order, which changes no cell's value."""
    index = tl.arange(0, PATCH * PATCH)
    y, x = tl.program_id(0) * PATCH + index // PATCH, tl.program_id(1) * PATCH + index % PATCH
    cell, inside = y * SIZES[1] + x, (y < SIZES[0]) & (x < SIZES[1])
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
    occupied, block = canvas.new_empty(plane.height, plane.width, dtype=torch.int8), max(8192 // columns, 1)
    _find_occupied[(triton.cdiv(cells, block),)](canvas, occupied, cells, channels, columns, block)
    nothing = occupied[:0, 0]
    return Reach(plane, occupied, None, nothing, nothing)


def spread(source: Reach, plane: Plane, radius: int) -> Reach:
    """The cells of `plane` that lie within `radius` of the source's, counted in the source's cells."""
    sizes = height, width, small_height, small_width = plane.sizes
    window = (max(height // source.plane.height, 1), max(source.plane.height // height, 1), radius)
    across, reached = source.reached.new_empty(source.plane.height, width), source.reached.new_empty(height, width)
    count = reached.new_full((1,), small_height * small_width, dtype=torch.int32)
    cell_rows, row_cells = count.new_empty(height * width), count.new_empty(height * width + small_height * small_width)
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
