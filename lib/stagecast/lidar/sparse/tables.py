"""Neighbour tables in eager PyTorch: for each output voxel and kernel offset, the input row or -1.

Indices are rows of (batch, three spatial axes). A strided convolution's outputs are in ascending order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from stagecast.errors import InputError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    submanifold: bool  # outputs exist only where inputs do

    @property
    def volume(self) -> int:
        return math.prod(self.kernel)

    @property
    def reach(self) -> Shape:
        """Per axis, the most outputs that one input contributes to."""
        axes = zip(self.kernel, self.stride, self.dilation, strict=True)
        return tuple(math.ceil((d * (k - 1) + 1) / s) for k, s, d in axes)

    def output_shape(self, shape: Sequence[int]) -> Shape:
        axes = zip(shape, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes)


def keys_of(batch: torch.Tensor, places: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Each voxel's index in the flattened [batch, *shape] grid."""
    return ((batch * shape[0] + places[..., 0]) * shape[1] + places[..., 1]) * shape[2] + places[..., 2]


def indices_of(keys: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The inverse of `keys_of`."""
    plane = shape[1] * shape[2]
    columns = [keys // (shape[0] * plane), keys // plane % shape[0], keys // shape[2] % shape[1], keys % shape[2]]
    return torch.stack(columns, dim=1).int()


def check_indices(indices: torch.Tensor, shape: Shape) -> None:
    if indices.ndim != 2 or indices.shape[1] != 4 or indices.is_floating_point():
        raise InputError(
            f"voxel indices are {indices.dtype} {list(indices.shape)}; expected integers [N, 4], batch first."
        )
    if ((indices < 0).any() | (indices[:, 1:] >= _tensor(shape, indices.device)).any()).item():
        raise InputError(
            f"voxel indices reach {indices[:, 1:].amax(0).tolist()} or are negative; the grid is {list(shape)}."
        )


def output_indices(indices: torch.Tensor, shape: Shape, geometry: Geometry) -> torch.Tensor:
    if geometry.submanifold:
        return indices
    out_shape = geometry.output_shape(shape)
    stride = _tensor(geometry.stride, indices.device)
    scaled = indices[:, None, 1:] - _offsets(geometry, indices.device)
    places = scaled // stride
    inside = (places >= 0) & (places < _tensor(out_shape, indices.device))
    reached = ((places * stride == scaled) & inside).all(dim=2)
    keys = keys_of(indices[:, :1].long(), places, out_shape)
    return indices_of(keys[reached].unique(), out_shape)


def neighbour_table(indices: torch.Tensor, shape: Shape, outputs: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    if not len(indices):
        return indices.new_full((len(outputs), geometry.volume), -1, dtype=torch.int32)
    known, rows = keys_of(indices[:, 0].long(), indices[:, 1:], shape).sort()
    places = outputs[:, None, 1:] * _tensor(geometry.stride, indices.device) + _offsets(geometry, indices.device)
    inside = ((places >= 0) & (places < _tensor(shape, indices.device))).all(dim=2)
    wanted = keys_of(outputs[:, :1].long(), places, shape)
    found = torch.searchsorted(known, wanted).clamp(max=len(known) - 1)
    return torch.where(inside & (known[found] == wanted), rows[found], -1).int()


def cell_table(indices: torch.Tensor, shape: Shape, batch_size: int = 1) -> torch.Tensor:
    """For each cell of the dense grid, its row or -1."""
    table = indices.new_full((batch_size * math.prod(shape),), -1, dtype=torch.int32)
    rows = torch.arange(len(indices), dtype=torch.int32, device=indices.device)
    return table.index_put_((keys_of(indices[:, 0].long(), indices[:, 1:], shape),), rows)


def look_up(features: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """features[table], with zeros where the table names no row. It exports as one Gather."""
    rows = features.shape[0]
    # Padding rows of a table may hold anything, so the upper end is checked too.
    shifted = table.clamp(min=-1).clamp(max=rows) + 1
    between_zero_rows = torch.nn.functional.pad(features, (0, 0, 1, 1))
    return torch.nn.functional.embedding(shifted, between_zero_rows)


@cache
def _tensor(values: Shape, device: torch.device) -> torch.Tensor:
    return torch.tensor(values, device=device)


@cache
def _offsets(geometry: Geometry, device: torch.device) -> torch.Tensor:
    """The input position of each kernel offset, relative to an output's position times the stride."""
    grid = torch.cartesian_prod(*(torch.arange(size) for size in geometry.kernel))
    return (grid * torch.tensor(geometry.dilation) - torch.tensor(geometry.padding)).to(device)
