"""The sparse layers. What runs them is a Form, so that one network trains, exports and runs in Triton."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from stagecast.errors import DeclarationError
from stagecast.lidar.sparse import tables
from stagecast.lidar.sparse.tables import Geometry, Shape

# A set of voxels is known by the strided convolutions that led to it from the input.
Level = tuple[Geometry, ...]
INPUT_LEVEL: Level = ()


def level_after(level: Level, geometry: Geometry) -> Level:
    return level if geometry.submanifold else (*level, geometry)


@dataclasses.dataclass(frozen=True)
class SparseTensor:
    """The part of spconv's SparseConvTensor that networks use.

    Args:
        features: [N, channels].
        indices: [N, 4] integers: the place in the batch, then the three spatial axes. Rows must be distinct.
        spatial_shape: The size of the grid.
        batch_size: The number of frames.
        level, form: The layers set these.
    """

    features: torch.Tensor
    indices: torch.Tensor
    spatial_shape: Sequence[int]
    batch_size: int = 1
    level: Level = INPUT_LEVEL
    form: Form | None = None

    def replace_feature(self, features: torch.Tensor) -> SparseTensor:
        """Other features on the same voxels."""
        return dataclasses.replace(self, features=features)

    def __add__(self, other: SparseTensor) -> SparseTensor:
        """Raises `DeclarationError` unless both are on the same voxels."""
        if other.level != self.level:
            raise DeclarationError("only sparse tensors on the same voxels can be added.")
        return self.replace_feature(self.features + other.features)

    def dense(self, channels_first: bool = True) -> torch.Tensor:
        """[batch, channels, *spatial_shape], or with the channels last. Cells without a voxel hold zeros."""
        x = with_form(self)
        assert x.form
        grid = x.form.dense(x).view(self.batch_size, *self.spatial_shape, self.features.shape[1])
        if channels_first:
            grid = grid.permute(0, 4, 1, 2, 3)
        return grid.contiguous()  # as in spconv, on which callers rely when they `view` it


class Form:
    """How convolutions run during one forward pass. This one is eager, and builds each table once.

    Subclasses override `begin`, `neighbours`, `multiply` and `dense`, to export or to run in Triton.
    """

    def __init__(self) -> None:
        self.built: dict[tuple[Level, Geometry], tuple[torch.Tensor, Any]] = {}
        self.made_dense: list[Level] = []
        self.input_shape: Shape = ()
        self._keys: dict[str, tuple[Level, Geometry]] = {}

    def begin(self, x: SparseTensor) -> None:
        self.input_shape = tuple(x.spatial_shape)
        tables.check_indices(x.indices, self.input_shape)

    def neighbours(self, x: SparseTensor, geometry: Geometry) -> tuple[torch.Tensor, Any]:
        """The output's indices, and the table in whatever form `multiply` takes."""
        shape = tuple(x.spatial_shape)
        outputs = tables.output_indices(x.indices, shape, geometry)
        return outputs, tables.neighbour_table(x.indices, shape, outputs, geometry)

    def multiply(
        self, conv: SparseConv3d, features: torch.Tensor, table: Any, residual: torch.Tensor | None, relu: bool
    ) -> torch.Tensor:
        result = functional.linear(tables.look_up(features, table).flatten(1), conv.weight.flatten(1), conv.bias)
        return epilogue(result, residual, relu)

    def dense(self, x: SparseTensor) -> torch.Tensor:
        """[cells, channels]. A subclass may give the cells more than one axis."""
        self.made_dense.append(x.level)
        return tables.look_up(x.features, tables.cell_table(x.indices, tuple(x.spatial_shape), x.batch_size))

    def convolve(self, conv: SparseConv3d, x: SparseTensor, residual: torch.Tensor | None, relu: bool) -> SparseTensor:
        geometry = conv.geometry
        use = (x.level, geometry)
        if conv.indice_key:
            self._check_key(conv.indice_key, x.level, geometry)
        if use not in self.built:
            self.built[use] = self.neighbours(x, geometry)
        indices, table = self.built[use]
        features = self.multiply(conv, x.features, table, residual, relu)
        level = level_after(x.level, geometry)
        return SparseTensor(features, indices, geometry.output_shape(x.spatial_shape), x.batch_size, level, self)

    def _check_key(self, key: str, level: Level, geometry: Geometry) -> None:
        """Tables are shared without keys here. But spconv would reuse the first one, so the two would disagree."""
        first_level, first_geometry = self._keys.setdefault(key, (level, geometry))
        if first_geometry.kernel != geometry.kernel:
            problem = f"kernels {first_geometry.kernel} and {geometry.kernel}"
        elif (first_level, first_geometry) != (level, geometry):
            problem = "different voxels or strides"
        else:
            return
        raise DeclarationError(f"indice_key '{key}' is shared by {problem}. Give each its own key.")


def epilogue(features: torch.Tensor, residual: torch.Tensor | None, relu: bool) -> torch.Tensor:
    if residual is not None:
        features = features + residual
    return features.relu() if relu else features


_chosen_form: ContextVar[Form | None] = ContextVar("sparse form", default=None)


def chosen_form() -> Form | None:
    return _chosen_form.get()


@contextmanager
def using(form: Form) -> Iterator[None]:
    token = _chosen_form.set(form)
    try:
        yield
    finally:
        _chosen_form.reset(token)


def with_form(x: Any) -> SparseTensor:
    """A network's input, ours or spconv's, joined to the form that will run it."""
    if getattr(x, "form", None):
        return x
    form = chosen_form() or Form()
    joined = SparseTensor(x.features, x.indices, tuple(x.spatial_shape), x.batch_size, form=form)
    form.begin(joined)
    return joined


class SparseModule(nn.Module):
    """Derive from it for a module that takes and gives sparse tensors. `SparseSequential` gives others the features."""


def _triple(value: int | Sequence[int]) -> Shape:
    return (value,) * 3 if isinstance(value, int) else tuple(value)


class SparseConv3d(SparseModule):
    """spconv 2's sparse convolution, with an output wherever the kernel meets a voxel.

    The weight is [out, k0, k1, k2, in].

    Args:
        in_channels, out_channels, kernel_size, stride, padding, dilation, bias: As for `torch.nn.Conv3d`.
        indice_key: spconv's name for a neighbour table. It is only checked, since tables are shared anyway.

    Raises:
        DeclarationError: In `forward`, if another kernel, stride or set of voxels has the same `indice_key`.
        InputError: In `forward`, if the indices are not [N, 4] integers inside the grid.
    """

    submanifold = False
    checkpoint_converter = "stagecast.lidar.sparse.weights:from_either_spconv"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        bias: bool = True,
        indice_key: str | None = None,
    ) -> None:
        super().__init__()
        kernel, dilation = _triple(kernel_size), _triple(dilation)
        if self.submanifold:  # always centred, whatever the padding says, as in spconv
            if not all(size % 2 for size in kernel):
                raise DeclarationError(f"a submanifold convolution needs an odd kernel, not {kernel}.")
            stride = 1
            padding = [size // 2 * step for size, step in zip(kernel, dilation, strict=True)]
        self.geometry = Geometry(kernel, _triple(stride), _triple(padding), dilation, self.submanifold)
        self.indice_key = indice_key
        self.weight = nn.Parameter(torch.empty(out_channels, *kernel, in_channels))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)  # as torch's own convolutions do
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def forward(
        self, x: Any, norm: nn.Module | None = None, residual: torch.Tensor | None = None, relu: bool = False
    ) -> SparseTensor:
        """Convolve `x`, a sparse tensor of ours or spconv's. Then apply `norm`, add `residual`, and apply a ReLU.

        Those three are passed in, so that a form can fuse them into the convolution once `norm` is folded away.
        """
        x = with_form(x)
        if norm is None or isinstance(norm, nn.Identity):
            return x.form.convolve(self, x, residual, relu)
        y = x.form.convolve(self, x, None, False)
        return y.replace_feature(epilogue(norm(y.features), residual, relu))


class SubMConv3d(SparseConv3d):
    """A submanifold convolution, with outputs only where the input has voxels.

    It takes the arguments of `SparseConv3d`, but ignores `stride` and `padding`, as spconv does. It raises
    `DeclarationError` for a kernel of an even size.
    """

    submanifold = True


def is_sparse_module(module: nn.Module) -> bool:
    """By name, so that a user's subclass of spconv's SparseModule counts without importing spconv."""
    return any(kind.__name__ == "SparseModule" for kind in type(module).__mro__)


class SparseSequential(nn.Sequential, SparseModule):
    """A `Sequential` of sparse modules and ordinary layers. The ordinary ones act on the features."""

    def forward(self, x: Any) -> Any:
        layers = [layer for layer in self if not isinstance(layer, nn.Identity)]
        while layers:
            layer = layers.pop(0)
            if isinstance(layer, SparseConv3d) and layers and isinstance(layers[0], nn.ReLU):
                layers.pop(0)  # the convolution takes the ReLU with it
                x = layer(x, relu=True)
            elif is_sparse_module(layer) or isinstance(x, torch.Tensor):
                x = layer(x)
            else:
                x = x.replace_feature(layer(x.features))
        return x
