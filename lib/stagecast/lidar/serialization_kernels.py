"""`serialize` on the GPU, in a few kernels, two sorts and one wait for the levels' sizes."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from stagecast.lidar import levels
from stagecast.lidar.grid import AlignedGrid, VoxelGrid
from stagecast.lidar.grouping_kernels import POINT_BLOCK, grid_arguments, point_key
from stagecast.lidar.levels import Level, Scheme, Serialized, number_voxels, point_codes, spread_bits

VOXEL_BLOCK, STEM_BLOCK = 32, 16
OUTSIDE, Z_BITS, CHILDREN = map(tl.constexpr, (levels.OUTSIDE, levels.Z_BITS, levels.CHILDREN))


@triton.jit(do_not_specialize=["total"])
def _encode(
    points: tl.tensor, spread: tl.tensor, codes: tl.tensor, total: tl.tensor, grid: tl.tuple, SHAPE: tl.constexpr,
    FEATURES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The codes of levels.point_codes. `spread` is the table of levels.spread_bits."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = point_key(points, index, total, grid, SHAPE, FEATURES)
    code = tl.load(spread + key // SHAPE[2] % SHAPE[0], key >= 0, other=0) << 2
    code |= tl.load(spread + key // (SHAPE[0] * SHAPE[2]), key >= 0, other=0) << 1
    code |= tl.load(spread + key % SHAPE[2], key >= 0, other=0)
    tl.store(codes + index, tl.where(key >= 0, code, OUTSIDE), index < total)


@triton.jit
def _start(numbers: tl.tensor, level: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The number of a level's first voxel."""
    return tl.load(numbers + level * total - 1, level > 0, other=-1) + 1


@triton.jit(do_not_specialize=["total"])
def _list_voxels(
    codes: tl.tensor, order: tl.tensor, numbers: tl.tensor, is_first: tl.tensor, keys: tl.tensor, swapped: tl.tensor,
    parents: tl.tensor, first_child: tl.tensor, sources: tl.tensor, point_voxels: tl.tensor, total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A key is a code with its level above it, so the keys of all levels ascend together."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    level = tl.program_id(1)
    place = level * total + index
    present = index < total
    first = tl.load(is_first + place, present, other=0) != 0
    number = tl.load(numbers + place, present, other=0)
    code = tl.load(codes + index, present, other=0)
    key = (code >> (3 * level)) + level.to(tl.int64) * OUTSIDE
    tl.store(keys + number, key, first)
    tl.store(swapped + number, key ^ ((((key >> 1) ^ key) & (Z_BITS << 1)) * 3), first)
    if level + 1 < tl.num_programs(1):
        above = tl.load(numbers + place + total, first, other=0) - _start(numbers, level + 1, total)
        tl.store(parents + number, above, first)
    if level > 0:
        tl.store(first_child + number, tl.load(numbers + place - total, first, other=0), first)
    else:
        source = tl.load(order + index, present, other=0)
        tl.store(sources + number, source, first)
        tl.store(point_voxels + source, tl.where(code < OUTSIDE, number, -1), present)


@triton.jit(do_not_specialize=["voxels", "bits"])
def _hilbert_keys(
    keys: tl.tensor, others: tl.tensor, voxels: tl.tensor, bits: tl.tensor, BLOCK: tl.constexpr
) -> None:  # fmt: skip
    """serialization.hilbert_codes, of the keys and of the swapped ones. `others` has a row for each later curve."""
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_swapped = tl.program_id(1)
    present = number < voxels
    key = tl.where(is_swapped == 1, tl.load(others + number, present, 0), tl.load(keys + number, present, 0))
    dropped = key // OUTSIDE * 3
    code = (key % OUTSIDE) << dropped
    bit = bits.to(tl.int64) - 1
    while bit > 0:
        lower_x = ((tl.full((), 1, tl.int64) << (3 * bit)) - 1) & (Z_BITS << 2)
        for axis in tl.static_range(3):
            is_set = ((code >> (3 * bit + 2 - axis)) & 1) == 1
            unequal = (code ^ (code << axis)) & lower_x
            code ^= tl.where(is_set, lower_x, unequal | (unequal >> axis))
        bit -= 1
    for doubling in tl.static_range(6):
        code ^= code >> (1 << doubling)
    tl.store(others + (1 + is_swapped) * voxels + number, (code >> dropped) | (key & -OUTSIDE), present)


@triton.jit(do_not_specialize=["total", "voxels"])
def _fill_tables(
    keys: tl.tensor, orders: tl.tensor, first_child: tl.tensor, numbers: tl.tensor, neighbours: tl.tensor,
    children: tl.tensor, windows: tl.tensor, places: tl.tensor, total: tl.tensor, voxels: tl.tensor,
    WINDOW: tl.constexpr, CURVES: tl.constexpr, HALVINGS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each voxel's entries in the neighbours, children, windows and places of its Level."""
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = number < voxels
    key = tl.load(keys + number, present, other=0)
    level = (key // OUTSIDE).to(tl.int32)
    start = _start(numbers, level, total)
    count = _start(numbers, level + 1, total) - start

    # The neighbours' keys. A step along one axis is a sum whose carries skip the other axes' bits.
    offset = tl.arange(0, 32)[None, :]
    wanted = (key & -OUTSIDE)[:, None] + tl.zeros((1, 32), tl.int64)
    for axis in tl.static_range(3):
        bits = tl.full((1, 1), Z_BITS << (2 - axis), tl.int64)
        step = offset // (3 ** (2 - axis)) % 3
        own = key[:, None] & bits
        wanted |= tl.where(step == 1, own, tl.where(step == 0, own - 1, (own | ~bits) + 1) & bits)
    is_asked = present[:, None] & (offset < 27)
    # A binary search for the last key that is not above the wanted one.
    found = tl.zeros((BLOCK, 32), tl.int32)
    for halving in range(HALVINGS):
        ahead = found + (1 << (HALVINGS - 1 - halving))
        fits = is_asked & (ahead < voxels)
        found = tl.where(fits & (tl.load(keys + ahead, fits, other=0) <= wanted), ahead, found)
    row = tl.where(tl.load(keys + found) == wanted, found - start[:, None], -1)
    tl.store(neighbours + number[:, None] * 27 + offset, row, is_asked)

    # The children are consecutive rows, which end where the next voxel's begin.
    is_parent = present & (level > 0)
    child = tl.arange(0, CHILDREN)[None, :]
    has_next = number + 1 < voxels
    last_child = tl.where(has_next, tl.load(first_child + number + 1, has_next, other=0), start) - 1
    child_number = tl.minimum(tl.load(first_child + number, is_parent, other=0)[:, None] + child, last_child[:, None])
    below = _start(numbers, level - 1, total)[:, None]
    tl.store(children + number[:, None] * CHILDREN + child, child_number - below, is_parent[:, None])

    # The last window starts with `borrowed` voxels of the one before it, which are therefore stored twice.
    position = number - start
    size = tl.minimum(count, WINDOW)
    before_last = (count - 1) // size * size
    borrowed = before_last + size - count
    for curve in tl.static_range(CURVES):
        member = position
        if curve > 0:
            member = tl.load(orders + (curve - 1) * voxels + number, present, other=0).to(tl.int32) - start
        slots = windows + CURVES * (start + level * WINDOW) + curve * (before_last + size) + position
        tl.store(slots, member, present & (position < before_last))
        tl.store(slots + borrowed, member, present & (position >= count - size))
        own_place = tl.where(position < before_last, position, position + borrowed)
        tl.store(places + CURVES * start + curve * count + member, own_place, present)


@triton.jit(do_not_specialize=["voxels"], do_not_specialize_on_alignment=["around"])
def _stem_neighbours(
    keys: tl.tensor, parents: tl.tensor, around: tl.tensor, octants: tl.tensor, table: tl.tensor, voxels: tl.tensor,
    KERNEL: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A cell up to two steps away is a child of one of the 27 `around` the parent, so nothing need be searched."""
    number = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    offset = tl.arange(0, COLUMNS)[None, :]
    is_asked = (number < voxels) & (offset < KERNEL**3)
    own = (tl.load(keys + number, number < voxels, other=0) % CHILDREN).to(tl.int32)
    side = tl.zeros((BLOCK, COLUMNS), tl.int32)  # which of the parent's 27 neighbours holds the cell
    octant = tl.zeros((BLOCK, COLUMNS), tl.int32)  # and which of its 8 children the cell is
    for axis in tl.static_range(3):
        # Among the six cells that three parents cover.
        place = 2 + ((own >> (2 - axis)) & 1) + offset // (KERNEL ** (2 - axis)) % KERNEL - KERNEL // 2
        side = side * 3 + place // 2
        octant = octant * 2 + place % 2
    parent = tl.load(around + tl.load(parents + number, number < voxels, other=0) * 27 + side, is_asked, other=-1)
    row = tl.load(octants + parent * CHILDREN + octant, parent >= 0, other=-1)
    tl.store(table + number * KERNEL**3 + offset, row, is_asked)


def serialize_quickly(points: torch.Tensor, grid: VoxelGrid, scheme: Scheme) -> Serialized | None:
    """None for a cloud with no point in the grid, and for a stem with no second level to find its neighbours by."""
    total = len(points)
    points = points.contiguous()
    depth, window, curves, *_ = scheme
    if not total or (scheme.stem_kernel > 1 and depth == 1):
        return None
    blocks = triton.cdiv(total, POINT_BLOCK)
    if isinstance(grid, AlignedGrid) or curves > 2 or math.prod(grid.shape) >= 2**31:
        cells, codes = point_codes(points, grid)
    else:  # one launch, where an int32 can number the cells and nothing else reads them
        codes = points.new_empty(total, dtype=torch.int64)
        geometry = (*grid_arguments(grid), points.shape[1])
        _encode[(blocks,)](points, spread_bits(points.device), codes, total, *geometry, POINT_BLOCK)
    codes, order = codes.sort(stable=True)
    is_first, numbers = number_voxels(codes, depth)
    ends = [last + 1 for last in numbers[:, -1].tolist()]
    voxels = ends[-1]
    if not voxels:
        return None

    # Each table holds all levels, and is cut into them at the end.
    keys = codes.new_empty(voxels)
    sources = codes.new_empty(ends[0])
    point_voxels = codes.new_empty(total)
    others = codes.new_empty(curves - 1, voxels)  # the keys along each curve but the first
    parents = numbers.new_empty(voxels)
    first_child = numbers.new_empty(voxels)
    neighbours = numbers.new_empty(voxels, 27)
    children = numbers.new_empty(voxels, CHILDREN.value)
    places = numbers.new_empty(curves * voxels)
    windows = numbers.new_empty(curves * (voxels + depth * window))  # each level has room for one more window
    _list_voxels[(blocks, depth)](
        codes, order, numbers, is_first, keys, others, parents, first_child, sources, point_voxels, total,
        POINT_BLOCK,
    )  # fmt: skip
    if curves > 2:
        bits = scheme.hilbert_bits(cells)
        _hilbert_keys[(triton.cdiv(voxels, POINT_BLOCK), 2)](keys, others, voxels, bits, POINT_BLOCK)
    halvings = max(voxels.bit_length(), 20)  # each value compiles a kernel, so nearly all frames share one
    _fill_tables[(triton.cdiv(voxels, VOXEL_BLOCK),)](
        keys, others.argsort(), first_child, numbers, neighbours, children, windows, places, total, voxels, window,
        curves, halvings, VOXEL_BLOCK,
    )  # fmt: skip
    tables = []
    for number, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        size = min(end - start, window)
        slots = -(-(end - start) // size) * size
        tables.append(
            Level(
                neighbours[start:end],
                windows.as_strided((curves, slots // size, size), (slots, size, 1), curves * (start + number * window)),
                places[curves * start : curves * end].view(curves, -1),
                children[start:end] if number > 0 else children[start:start],
                parents[start:end] if end < voxels else parents[start:start],
            )
        )
    if scheme.stem_kernel > 1:
        stem_table = _stem_table(keys[: ends[0]], tables[0], tables[1], scheme.stem_kernel)
        tables[0] = tables[0]._replace(stem_neighbours=stem_table)
    return Serialized(tables, points[sources], point_voxels)


def _stem_table(keys: torch.Tensor, finest: Level, above: Level, kernel: int) -> torch.Tensor:
    voxels = len(keys)
    parents = finest.parents
    # The row of each parent's child in each of its 8 octants, or -1.
    octants = parents.new_full((len(above.neighbours) * CHILDREN.value,), -1)
    rows = torch.arange(voxels, dtype=parents.dtype, device=parents.device)
    octants.scatter_(0, (keys % CHILDREN.value).add_(parents, alpha=CHILDREN.value), rows)
    table = parents.new_empty(voxels, kernel**3)
    _stem_neighbours[(triton.cdiv(voxels, STEM_BLOCK),)](
        keys, parents, above.neighbours, octants, table, voxels, kernel, triton.next_power_of_2(kernel**3), STEM_BLOCK
    )
    return table
