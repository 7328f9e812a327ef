"""What a graph takes and gives, and the shapes that its engine accepts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel

from stagecast.errors import ConfigError, choices
from stagecast.model.config import ShapeRange
from stagecast.model.stages import Capacity

if TYPE_CHECKING:
    import onnx

T = TypeVar("T")
Profile = dict[str, ShapeRange]
Span = tuple[int, int, int]  # the min, opt and max of one axis
# An axis that only the frames bound may grow or shrink by this factor.
HEADROOM = 2
HOST_CONTROLLED_OPS = {"GRU", "LSTM", "RNN", "Loop", "Scan", "If", "NonZero"}


class TensorSpec(BaseModel):
    """A graph's input or output. `shape` is in the module's axis order, with names for dynamic axes."""

    dtype: str
    shape: list[int | str]
    channels_last: bool = False

    def stored_order(self, axes: Sequence[T]) -> list[T]:
        """Something given per axis, in the order that the ONNX file and the engine have."""
        return [axes[0], *axes[2:], axes[1]] if self.channels_last else list(axes)

    def module_order(self, axes: Sequence[T]) -> list[T]:
        """The inverse of `stored_order`."""
        return [axes[0], axes[-1], *axes[1:-1]] if self.channels_last else list(axes)


class Signature(BaseModel):
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    is_quantized: bool = False
    waits_for_host: bool = False  # its engine cannot then be part of a CUDA graph

    @classmethod
    def of(cls, model: onnx.ModelProto, channels_last: Collection[str] = ()) -> Signature:
        from onnx.helper import tensor_dtype_to_np_dtype

        def spec_of(value: onnx.ValueInfoProto) -> TensorSpec:
            tensor = value.type.tensor_type
            stored = [
                dim.dim_value if dim.HasField("dim_value") else dim.dim_param or f"{value.name}_{axis}"
                for axis, dim in enumerate(tensor.shape.dim)
            ]
            dtype = tensor_dtype_to_np_dtype(tensor.elem_type).name
            result = TensorSpec(dtype=dtype, shape=[], channels_last=value.name in channels_last)
            result.shape = result.module_order(stored)
            return result

        return cls(
            inputs={value.name: spec_of(value) for value in model.graph.input},
            outputs={value.name: spec_of(value) for value in model.graph.output},
            is_quantized=any(node.op_type == "DequantizeLinear" for node in model.graph.node),
            # A plugin may read a count on the host, as a strided sparse convolution does.
            waits_for_host=any(node.domain or node.op_type in HOST_CONTROLLED_OPS for node in model.graph.node),
        )


def resolve_profile(
    declared: Mapping[str, Sequence[int | str]],
    seen: Sequence[Mapping[str, Sequence[int]]],
    capacities: Mapping[str, Capacity],
    configured: Mapping[str, ShapeRange],
    seen_ends: Collection[str] = (),
) -> Profile:
    """A range for each dynamic input: from config, else from capacities, else from the frames' shapes.

    Inputs that share an axis name share its range, so configuring one of them is enough. `seen_ends` are the
    ends, min or max, at which the frames' sizes get no headroom.
    """
    ranges = _configured_ranges(declared, configured)
    for name, shape in declared.items():
        for axis, size in enumerate(shape):
            if isinstance(size, str) and size not in ranges:
                sizes = sorted(max(frame[name][axis], 1) for frame in seen)
                # Any number of rows works, but a convolution fails to build for an image of one pixel.
                is_count = axis == 0 or size in capacities or len(shape) <= 3
                ranges[size] = _derived_range(sizes, capacities.get(size), is_count, seen_ends)

    profile = {}
    for name, shape in declared.items():
        if any(isinstance(size, str) for size in shape):
            spans = [ranges[size] if isinstance(size, str) else (size, size, size) for size in shape]
            low, usual, high = zip(*spans, strict=True)
            profile[name] = ShapeRange(min=list(low), opt=list(usual), max=list(high))
    return profile


def _configured_ranges(
    declared: Mapping[str, Sequence[int | str]], configured: Mapping[str, ShapeRange]
) -> dict[str, Span]:
    """The ranges that config gives, by the name of the dynamic axis."""
    ranges: dict[str, Span] = {}
    for name, given in configured.items():
        if name not in declared:
            raise ConfigError(f"input_shapes: unknown input '{name}'. {choices(name, declared)}")
        shape = declared[name]
        if len(given.min) != len(shape):
            raise ConfigError(f"input_shapes.{name} has {len(given.min)} axes, but the input is {list(shape)}.")
        spans = zip(given.min, given.opt, given.max, strict=True)
        for axis, (size, span) in enumerate(zip(shape, spans, strict=True)):
            if isinstance(size, int) and span != (size, size, size):
                raise ConfigError(
                    f"input_shapes.{name}: axis {axis} is static, of size {size}, but the profile gives "
                    f"{span[0]} to {span[2]}. Write {size} in min, opt and max, or declare the axis dynamic."
                )
            if isinstance(size, str) and ranges.setdefault(size, span) != span:
                raise ConfigError(
                    f"input_shapes.{name}: axis {axis} ('{size}') is given {list(span)}, but another input "
                    f"with that axis is given {list(ranges[size])}. Make them equal."
                )
    return ranges


def _derived_range(sizes: Sequence[int], capacity: Capacity | None, is_count: bool, seen_ends: Collection[str]) -> Span:
    """The range of an axis that config says nothing of. `sizes` are those of the frames, in ascending order."""
    capacity = capacity or Capacity(sizes[-1] * HEADROOM)
    if capacity.min:
        smallest = capacity.min
    elif "min" in seen_ends:
        smallest = sizes[0]
    elif is_count:
        smallest = 1
    else:
        smallest = max(sizes[0] // HEADROOM, 1)
    largest = sizes[-1] if "max" in seen_ends else capacity.limit
    median = sizes[len(sizes) // 2]
    usual = capacity.opt or max(median, smallest)
    return smallest, min(usual, largest), largest
