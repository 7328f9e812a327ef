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
# An axis that only the frames bound may grow or shrink by this factor.
HEADROOM = 2
HOST_CONTROLLED_OPS = {"GRU", "LSTM", "RNN", "Loop", "Scan", "If", "NonZero"}


class Border(BaseModel):
    """A graph's input or output. `shape` is in the module's axis order, with names for dynamic axes."""

    dtype: str
    shape: list[int | str]
    channels_last: bool = False

    def stored_order(self, axes: Sequence[T]) -> list[T]:
        """Something given per axis, in the order that the ONNX file and the engine have."""
        return [axes[0], *axes[2:], axes[1]] if self.channels_last else list(axes)

    def module_order(self, axes: Sequence[T]) -> list[T]:
        return [axes[0], axes[-1], *axes[1:-1]] if self.channels_last else list(axes)


class Signature(BaseModel):
    inputs: dict[str, Border]
    outputs: dict[str, Border]
    is_quantized: bool = False
    waits_for_host: bool = False  # its engine cannot then be part of a CUDA graph

    @classmethod
    def of(cls, model: onnx.ModelProto, channels_last: Collection[str] = ()) -> Signature:
        from onnx.helper import tensor_dtype_to_np_dtype

        def border(value: onnx.ValueInfoProto) -> Border:
            tensor = value.type.tensor_type
            stored = [
                dim.dim_value if dim.HasField("dim_value") else dim.dim_param or f"{value.name}_{axis}"
                for axis, dim in enumerate(tensor.shape.dim)
            ]
            dtype = tensor_dtype_to_np_dtype(tensor.elem_type).name
            result = Border(dtype=dtype, shape=[], channels_last=value.name in channels_last)
            result.shape = result.module_order(stored)
            return result

        return cls(
            inputs={value.name: border(value) for value in model.graph.input},
            outputs={value.name: border(value) for value in model.graph.output},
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
    ranges: dict[str, tuple[int, int, int]] = {}
    for name, given in configured.items():
        if name not in declared:
            raise ConfigError(f"input_shapes: unknown input '{name}'. {choices(name, declared)}")
        shape = declared[name]
        if len(given.min) != len(shape):
            raise ConfigError(f"input_shapes.{name} has {len(given.min)} axes, but the input is {list(shape)}.")
        for axis, (size, span) in enumerate(zip(shape, zip(given.min, given.opt, given.max, strict=True), strict=True)):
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

    for name, shape in declared.items():
        for axis, size in enumerate(shape):
            if isinstance(size, str) and size not in ranges:
                sizes = sorted(max(frame[name][axis], 1) for frame in seen)
                capacity = capacities.get(size, Capacity(sizes[-1] * HEADROOM))
                # Any number of rows works, but a convolution fails to build for an image of one pixel.
                is_count = axis == 0 or size in capacities or len(shape) <= 3
                smallest = 1 if is_count else max(sizes[0] // HEADROOM, 1)
                smallest = sizes[0] if "min" in seen_ends else smallest
                smallest = capacity.min or smallest
                largest = sizes[-1] if "max" in seen_ends else capacity.limit
                usual = capacity.opt or max(sizes[len(sizes) // 2], smallest)
                ranges[size] = (smallest, min(usual, largest), largest)

    def shape_range(shape: Sequence[int | str]) -> ShapeRange:
        low, usual, high = zip(*(ranges[size] if isinstance(size, str) else (size,) * 3 for size in shape), strict=True)
        return ShapeRange(min=list(low), opt=list(usual), max=list(high))

    return {name: shape_range(shape) for name, shape in declared.items() if any(isinstance(s, str) for s in shape)}
