"""A cloud as levels of ever coarser voxels, each in z-order, with the tables that point transformers read.

A voxel's code interleaves the bits of its x, y and z, so dropping three bits gives its parent's code.
One sort therefore orders every level, and a parent's children are consecutive rows.
"""

import torch
from torch.nn import functional

from stagecast.errors import ConfigError
from stagecast.lidar.grid import VoxelGrid
from stagecast.lidar.levels import (
    AXIS_BITS,
    CHILDREN,
    OUTSIDE,
    Z_BITS,
    Level,
    Scheme,
    Serialized,
    multiples,
    number_voxels,
    point_codes,
)
from stagecast.lidar.sparse.tables import Geometry, neighbour_table


def serialize(points: torch.Tensor, grid: VoxelGrid, scheme: Scheme, eager: bool = False) -> Serialized:
    """Every level has at least one voxel: a cloud with no point in the grid gets one that no point belongs to.

    The PyTorch code here defines the result. A GPU runs Triton kernels instead, unless `eager` is set.
    """
    if max(grid.shape) >= 1 << AXIS_BITS:
        raise ConfigError(f"the grid is {list(grid.shape)} voxels; an axis must have fewer than {1 << AXIS_BITS:,}.")
    if points.is_cuda and not eager:
        from stagecast.lidar.serialization_kernels import serialize_quickly

        if cloud := serialize_quickly(points, grid, scheme):
            return cloud
    device = points.device
    cells, codes = point_codes(points, grid)
    codes, order = codes.sort(stable=True)

    is_first, numbers = number_voxels(codes, scheme.depth)
    # One entry for each voxel of each level: where its first point is in the flattened [levels, points].
    heads = is_first.flatten().nonzero()[:, 0]
    if not len(heads):
        middle = [(low + high) / 2 for low, high in zip(grid.origin, grid.point_range[3:], strict=True)]
        stand_in = functional.pad(points.new_tensor([middle]), (0, points.shape[1] - 3))
        return serialize(stand_in, grid, scheme, eager=True)._replace(point_voxels=torch.full_like(order, -1))
    # The voxels of all levels are numbered in one sequence. These are each level's bounds in it.
    ends = (numbers[:, -1] + 1).tolist()
    starts = [0, *ends[:-1]]

    level_of = heads // len(points)
    sources = order[heads % len(points)]
    indices = functional.pad(cells[sources] >> level_of[:, None], (1, 0)).int()

    curve_codes = [codes[heads % len(points)]]
    curve_codes.append(_swap_x_and_y(curve_codes[0]))
    if scheme.curves > 2:
        curve_codes += hilbert_codes(torch.stack(curve_codes), scheme.hilbert_bits(cells))
    rows = torch.arange(len(heads), device=device)
    # The rows are in the first curve's order already. With the level above the code, one sort orders all levels.
    sort_keys = ((each >> 3 * level_of) + level_of * OUTSIDE for each in curve_codes[1:])
    curves = torch.stack([rows, *(keys.argsort() for keys in sort_keys)])
    positions = torch.empty_like(curves).scatter_(1, curves, rows.expand_as(curves)).int()
    curves = curves.int()

    # A voxel's first point lies in its parent one level up, and in its first child one level down.
    parents = numbers.flatten()[heads[: starts[-1]] + len(points)].int()
    first_child = numbers.flatten()[heads[ends[0] :] - len(points)]
    last_child = torch.cat([first_child[1:], first_child.new_full((1,), starts[-1])])[: len(first_child)] - 1
    children = torch.minimum(first_child[:, None] + multiples(CHILDREN, 1, device), last_child[:, None]).int()

    levels = []
    for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
        shape = tuple(-(-size >> number) for size in grid.shape)
        neighbours = _neighbours(indices[start:end], shape, 3)
        windows, places = _windows(curves[:, start:end] - start, positions[:, start:end] - start, scheme.window)
        # Level 0 has no rows in `children`. Each table counts from the start of the level that it points into.
        own_children = children[max(start - ends[0], 0) : end - ends[0]] - starts[number - 1]
        own_parents = parents[start:end] - end
        levels.append(Level(neighbours, windows, places, own_children, own_parents))
    if scheme.stem_kernel > 1:
        levels[0] = levels[0]._replace(stem_neighbours=_neighbours(indices[: ends[0]], grid.shape, scheme.stem_kernel))
    point_voxels = torch.empty_like(order).scatter_(0, order, torch.where(codes < OUTSIDE, numbers[0], -1).long())
    return Serialized(levels, points[sources[: ends[0]]], point_voxels)


def hilbert_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """From z-order codes, in a cube of `bits` bits a side (Skilling, 2004). Dropping three bits gives the parent's."""
    for bit in reversed(range(1, bits)):
        lower_x = (Z_BITS << 2) & ((1 << 3 * bit) - 1)
        for axis in range(3):
            is_set = (codes >> (3 * bit + 2 - axis)) & 1 == 1
            unequal = (codes ^ (codes << axis)) & lower_x
            # Mirror x, or else exchange it with this axis.
            codes = codes ^ torch.where(is_set, lower_x, unequal | (unequal >> axis))
    for shift in (1, 2, 4, 8, 16, 32):  # from Gray code
        codes = codes ^ (codes >> shift)
    return codes


def _neighbours(indices: torch.Tensor, shape: tuple[int, ...], kernel: int) -> torch.Tensor:
    geometry = Geometry((kernel,) * 3, (1, 1, 1), (kernel // 2,) * 3, (1, 1, 1), submanifold=True)
    return neighbour_table(indices, shape, indices, geometry)


def _swap_x_and_y(codes: torch.Tensor) -> torch.Tensor:
    unequal = ((codes >> 1) ^ codes) & (Z_BITS << 1)
    return codes ^ (unequal * 3)


def _windows(curves: torch.Tensor, positions: torch.Tensor, window: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A level smaller than a window is one short window, so no window holds padding and none needs a mask."""
    count = curves.shape[1]
    size = min(window, count)
    before_last = (count - 1) // size * size
    windows = torch.cat([curves[:, :before_last], curves[:, -size:]], dim=1).view(len(curves), -1, size)
    overlap = -count % size  # the last window starts with so many voxels of the one before it
    return windows, positions.add(positions >= before_last, alpha=overlap)
