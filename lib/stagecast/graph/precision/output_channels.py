"""Outputs with a channel whose variation half precision would round away, whatever its unit.

Rounding is relative to a value's size. So it is coarse for a channel that varies little around a large mean, and for
one so small that the type has run out of exponents. No graph says which axis holds the channels, so each is tried.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, element_type, producer, values_of
from stagecast.graph.precision.layers import Layers
from stagecast.graph.precision.retype import FLOAT

# A mean this many standard deviations from zero costs three of the type's bits.
OFFSET_DEVIATIONS = 8
# So does a channel whose values are mostly below the smallest normal number.
TINY_FACTOR = 4
SAMPLED_VALUES = 1 << 18
# The scale and the offset of these operators' results do not depend on those of their inputs.
RESETTING_OPS = {"LayerNormalization", "InstanceNormalization", "GroupNormalization", "Softmax", "Sigmoid", "Tanh"}
# These only pick or move values. Their input needs fp32 if their result does, even where the other values hide that.
SELECTING_OPS = {"Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape", "Transpose"}

OFFSET = "output: a channel varies little around its mean, so rounding would be coarse"
TINY = "output: a channel is so small that the type has few digits for it"


class OutputChannels:
    """Call `observe` with each frame's values of `tensors`, and then `protect`."""

    def __init__(self, graph: gs.Graph, outputs: list[gs.Tensor], smallest_normal: float) -> None:
        self._graph = graph
        self._smallest_normal = smallest_normal
        self._outputs = [tensor for tensor in outputs if element_type(tensor) == FLOAT]
        self._layers = Layers(graph)
        tail = self._layers.upstream(self._outputs, lambda tensor: not producer(tensor, *RESETTING_OPS))
        candidates = [*self._outputs, *(tensor for node in tail for tensor in node.inputs)]
        self.tensors = {each.name: each for each in candidates if each.inputs and element_type(each) == FLOAT}
        self._moments: dict[str, dict[object, _Moments]] = defaultdict(lambda: defaultdict(_Moments))

    def observe(self, values: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self.tensors.items():
            for axis, columns in _by_channel(tensor, values[name]):
                self._moments[name][axis, columns.shape[1]].add(columns)

    def protect(self, peaks: dict[str, float]) -> dict[str, str]:
        """The nodes to keep in fp32, with reasons. A bias that is to blame becomes a node of its own."""
        reasons: dict[str, str] = {}
        frontier: list[tuple[gs.Tensor, str | None]] = [(tensor, None) for tensor in self._outputs]
        while frontier:
            tensor, inherited = frontier.pop()
            reason = self._reason(tensor.name) or inherited
            if reason is None or tensor.name not in self.tensors:
                continue
            node = tensor.inputs[0]
            if node.name in reasons:
                continue
            if node not in self._layers:
                reasons[node.name] = reason
                passed_on = reason if node.op in SELECTING_OPS else None
                frontier += [(each, passed_on) for each in node.inputs]
            elif reason == TINY:
                reasons[node.name] = reason
            elif addition := self._split_bias(node):
                reasons[addition.name] = reason
                peaks[addition.inputs[0].name] = peaks[tensor.name]
        return reasons

    def _reason(self, name: str) -> str | None:
        moments = self._moments.get(name, {}).values()
        if any(each.is_below(TINY_FACTOR * self._smallest_normal) for each in moments):
            return TINY
        return OFFSET if any(each.is_offset() for each in moments) else None

    def _split_bias(self, layer: gs.Node) -> gs.Node | None:
        """Move the layer's bias into an Add, and return that. Only the Add then needs fp32."""
        bias = values_of(layer.inputs[2]) if len(layer.inputs) == 3 else None
        if bias is None or layer.op not in ("Conv", "ConvTranspose", "Gemm") or layer.attrs.get("beta", 1) != 1:
            return None
        if layer.op != "Gemm":
            bias = bias.reshape(-1, *[1] * (len(layer.inputs[1].shape) - 2))
        result = layer.outputs[0]
        product = gs.Variable(f"{layer.name}/unbiased", result.dtype, result.shape)
        layer.inputs = layer.inputs[:2]
        layer.outputs = [product]
        return add_node(self._graph, "Add", f"{layer.name}/bias", [product, bias], [result]).inputs[0]


class _Moments:
    """Each column's mean and mean square over all frames. Values that are not finite are masks, and do not count."""

    def __init__(self) -> None:
        self._sums: np.ndarray | int = 0

    def add(self, columns: np.ndarray) -> None:
        finite = np.isfinite(columns)
        values = np.where(finite, columns, 0).astype(np.float64)
        self._sums = self._sums + np.stack([finite.sum(0), values.sum(0), np.square(values).sum(0)])

    def is_below(self, limit: float) -> bool:
        _, mean_square = self._means()
        return bool(((mean_square > 0) & (mean_square < limit**2)).any())

    def is_offset(self) -> bool:
        mean, mean_square = self._means()
        variance = mean_square - mean**2
        varies = variance > 1e-14 * mean_square  # below that it is the rounding of these sums
        return bool((varies & (mean**2 > OFFSET_DEVIATIONS**2 * variance)).any())

    def _means(self) -> tuple[np.ndarray, np.ndarray]:
        count, total, squares = np.asarray(self._sums)
        return total / np.maximum(count, 1), squares / np.maximum(count, 1)


def _by_channel(tensor: gs.Tensor, values: np.ndarray) -> Iterator[tuple[int | None, np.ndarray]]:
    """A sample of the values with each static axis as the columns, and as one column."""
    random = np.random.default_rng(0)
    views: dict[int | None, np.ndarray] = {None: values.reshape(-1, 1)}
    for axis, size in enumerate(tensor.shape or ()):
        is_batch = axis == 0 and values.ndim != 1
        if isinstance(size, int) and size > 1 and not is_batch:
            views[axis] = np.moveaxis(values, axis, -1)
    for channel_axis, view in views.items():
        view = np.atleast_2d(view)
        rows = np.prod(view.shape[:-1])
        wanted = max(SAMPLED_VALUES // view.shape[-1], 64)
        if rows > wanted:
            view = view[np.unravel_index(random.integers(rows, size=wanted), view.shape[:-1])]
        yield channel_axis, view.reshape(-1, view.shape[-1])
