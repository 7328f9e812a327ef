"""Which nodes stay in fp32, and why. docs/precision.md states the rules."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import element_type, is_output, producer, values_of
from stagecast.graph.passes.names import matching
from stagecast.graph.precision.layers import LAYER_OPS, Layers
from stagecast.graph.precision.quantized_chains import PAIR_OPS, need_for_fp32, quantized_chains
from stagecast.graph.precision.retype import FLOAT, TYPE_BLIND_OPS, float_tensors, supports

# Frames that calibration did not see may reach this much higher.
HEADROOM = 2
# From here on fp16's step is above 1 cm, if the values are metres.
COORDINATE_MAGNITUDE = 16

ROUNDING_OPS = {"Floor", "Ceil", "Round", "Mod"}
COMPARISON_OPS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "TopK", "ArgMin", "ArgMax"}
ARITHMETIC_OPS = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Pow",
    "Sin",
    "Cos",
    "MatMul",
    "Gemm",
    "Einsum",
    "ReduceMean",
    "ReduceSum",
    "CumSum",
}
# These give infinity where an input is rounded to zero.
DIVIDING_OPS = {"Div", "Reciprocal", "Log"}
# An epsilon passes through these on its way to a division.
GUARD_OPS = {"Add", "Max", "Clip", "Sqrt", "Pow", "Expand", "Reshape", "Unsqueeze"}
# A mask's fill value passes through these.
CARRYING_OPS = {"Add", "Expand", "Reshape", "Unsqueeze", "Squeeze", "Transpose", "Slice", "Concat"}
# These lie between the Exp and the division of a softmax that is written by hand.
WEIGHING_OPS = {"Mul", "Div", "Pow", "MatMul", "ReduceSum", "ReduceMean", "Reciprocal", "Log"} | CARRYING_OPS
REARRANGING_OPS = {"Reshape", "Transpose", "Flatten", "Unsqueeze", "Squeeze"}
# For each of these, the input that holds positions.
POSITION_INPUTS = {"GridSample": 1, "RoiAlign": 1, "NonMaxSuppression": 0, "Resize": 2, "Range": 0}


class Islands:
    """`reasons` maps the name of each fp32 node to the first reason found for it."""

    def __init__(self, graph: gs.Graph, half: int, peaks: Mapping[str, float]) -> None:
        self.reasons: dict[str, str] = {}
        self._graph = graph
        self._half = half
        self._peaks = dict(peaks)
        self._limits = ml_dtypes.finfo(onnx.helper.tensor_dtype_to_np_dtype(half))
        self._nodes = [node for node in graph.nodes if float_tensors(node)]
        self._layers = Layers(graph)

    def find(
        self, patterns: Sequence[str], half_operators: Collection[str], for_outputs: Mapping[str, str]
    ) -> dict[str, str]:
        """`for_outputs` are the nodes that the outputs' channels need, with their reasons."""
        self._keep_configured(patterns)
        self._keep_overflow()
        self._keep_indices()
        self._keep_coordinates()
        self._keep_small_divisors()
        self._keep_normalized_exponentials()
        self.reasons = {**for_outputs, **self.reasons}
        for node in self._nodes:
            if node.op not in half_operators and not supports(node, self._half, self._graph.opset):
                self._keep([node], f"{node.op} has no half-precision form in opset {self._graph.opset}")
            elif node.op == "ConvTranspose" and self._half == onnx.TensorProto.BFLOAT16:
                self._keep([node], "TensorRT has no bf16 ConvTranspose")
        self._keep_stranded()
        self._keep_quantized_chains()
        return self.reasons

    def _keep_configured(self, patterns: Sequence[str]) -> None:
        for pattern in patterns:
            self._keep(matching(self._nodes, pattern, "keep_fp32"), f"config: keep_fp32 has '{pattern}'")

    def _keep_overflow(self) -> None:
        largest = float(self._limits.max)
        masks: set[str] = set()
        for node in self._nodes:
            # A mask's fill value comes through in some frame, even if calibration never selected it.
            carries = node.op in CARRYING_OPS and any(each.name in masks for each in node.inputs)
            if carries or node.op == "Where":
                fill = max(map(self._peak, node.inputs))
                if fill > largest:
                    masks.add(node.outputs[0].name)
                    self._peaks[node.outputs[0].name] = fill
            for tensor in float_tensors(node):
                peak = self._peak(tensor)
                if node.op == "ReduceL2" and tensor is node.outputs[0]:
                    peak **= 2  # the sum under the root
                # A constant is known exactly, so it needs no headroom.
                headroom = 1 if isinstance(tensor, gs.Constant) else HEADROOM
                if peak * headroom > largest:
                    self._keep([node], f"overflow: reaches {peak:.3g}, and the type ends at {largest:.5g}")

    def _keep_indices(self) -> None:
        reason = "index: computes an integer or a position, which rounding would move"
        for node in self._nodes:
            to_integer = node.op == "Cast" and _is_integer(node.outputs[0])
            if to_integer or node.op in ROUNDING_OPS or node.op in POSITION_INPUTS:
                slot = POSITION_INPUTS.get(node.op, 0)
                position = node.inputs[slot : slot + 1]  # empty if the node lacks that input
                # Resize takes its scales in fp32 whatever the type of its data.
                itself = [] if node.op == "Resize" else [node]
                self._keep([*itself, *self._layers.upstream(position, lambda tensor: True)], reason)

    def _keep_coordinates(self) -> None:
        """Large values that come from inputs or constants, not from learned layers, are coordinates."""
        large: set[str] = set()
        learned: set[str] = set()

        def is_coordinate(tensor: gs.Tensor) -> bool:
            if tensor.name in large or tensor.name in learned:
                return tensor.name in large
            is_unmeasured = isinstance(tensor, gs.Variable) and tensor.name not in self._peaks
            return element_type(tensor) == FLOAT and (is_unmeasured or self._peak(tensor) >= COORDINATE_MAGNITUDE)

        for node in self._graph.nodes:
            inputs = [tensor for tensor in node.inputs if element_type(tensor) == FLOAT]
            is_layer = node in self._layers or self._adds_bias(node)
            # What has been through 8 bits has no digits left to protect.
            if is_layer or node.op in PAIR_OPS or any(tensor.name in learned for tensor in inputs):
                learned.update(tensor.name for tensor in node.outputs)
            sources = [tensor for tensor in inputs if is_coordinate(tensor)]
            if is_layer or not (sources or any(map(is_coordinate, node.outputs))):
                continue
            if self._adds_mask(node, learned):
                continue
            large.update(each.name for each in node.outputs if self._peak(each) >= COORDINATE_MAGNITUDE)
            leaves_graph = any(is_output(self._graph, each) and is_coordinate(each) for each in node.outputs)
            if leaves_graph or node.op in ARITHMETIC_OPS | COMPARISON_OPS:
                peak = max(map(self._peak, [*sources, *node.outputs]))
                reason = f"coordinate: works on absolute values up to {peak:.3g}, where rounding is coarse"
                self._keep([node, *self._layers.upstream(sources, is_coordinate)], reason)

    def _adds_mask(self, node: gs.Node, learned: Collection[str]) -> bool:
        """Whether the node adds a mask to the logits of a Softmax. A mask's values are large, but need no precision."""
        has_logits = node.op == "Add" and any(tensor.name in learned for tensor in node.inputs)
        return has_logits and self._ends_in(node.outputs[0], lambda reader: reader.op == "Softmax")

    def _adds_bias(self, node: gs.Node) -> bool:
        """On more than two axes a linear layer is a MatMul and an Add."""
        if node.op != "Add":
            return False
        product, bias = sorted(node.inputs, key=lambda tensor: isinstance(tensor, gs.Constant))
        layer = producer(product, "MatMul")
        return isinstance(bias, gs.Constant) and len(bias.shape) == 1 and layer is not None and layer in self._layers

    def _keep_small_divisors(self) -> None:
        """An epsilon that rounds to zero would not guard its division, so the whole path stays."""
        smallest = float(self._limits.smallest_normal)
        for node in self._nodes:
            small = [each for each in float_tensors(node) if 0 < self._peak(each) < smallest]
            if not small or node.op in PAIR_OPS:  # a quantization scale may be small, as long as it is exact
                continue
            path = _path_to_divisions(node)
            reason = f"underflow: holds nothing above {self._peak(small[0]):.3g}"
            if any(each.op in DIVIDING_OPS for each in path) or path[-1].op == "Pow":
                self._keep(path, reason)
            elif self._needs_small(node, small[0]):
                self._keep([node], reason)

    def _needs_small(self, node: gs.Node, small: gs.Tensor) -> bool:
        """Whether a tiny tensor matters. It does not if it is only added to values whose rounding hides it anyway."""
        is_constant = isinstance(small, gs.Constant)
        if is_constant and (node.op in ("Add", "Concat") or small not in node.inputs[:2]):
            return False
        if self._is_large_sum(node):
            return False
        is_small_result = self._peak(node.outputs[0]) < float(self._limits.smallest_normal)
        return not (is_small_result and self._ends_in(node.outputs[0], self._is_large_sum))

    def _is_large_sum(self, node: gs.Node) -> bool:
        """Whether the node is a sum whose own rounding is far coarser than the type's smallest values."""
        least = float(self._limits.smallest_normal) / float(self._limits.eps)
        return node.op == "Add" and self._peak(node.outputs[0]) >= least

    def _ends_in(self, tensor: gs.Tensor, is_end: Callable[[gs.Node], bool]) -> bool:
        """Whether every reader of the tensor satisfies `is_end`. Nodes that only rearrange it are looked through."""
        readers = [reader for reader in tensor.outputs if reader.op not in ("Shape", "Size")]
        return not is_output(self._graph, tensor) and all(
            is_end(reader) or (reader.op in REARRANGING_OPS and self._ends_in(reader.outputs[0], is_end))
            for reader in readers
        )

    def _keep_normalized_exponentials(self) -> None:
        """A softmax written by hand: Exp soon underflows, yet the division by the sum makes even tiny values count."""
        weights: set[str] = set()
        for node in self._nodes:
            is_weighing = node.op in WEIGHING_OPS and node not in self._layers
            if node.op == "Exp" or (is_weighing and any(tensor.name in weights for tensor in node.inputs)):
                weights.add(node.outputs[0].name)
            if node.op in DIVIDING_OPS and node.inputs[-1].name in weights:
                path = self._layers.upstream(node.outputs, lambda tensor: tensor.name in weights)
                self._keep(path, "underflow: exponentials that are divided by their sum")

    def _keep_stranded(self) -> None:
        """A region with no layer in it gains less from half precision than its casts would cost."""
        half_nodes = [node for node in self._nodes if node.name not in self.reasons and node.op not in TYPE_BLIND_OPS]
        unreached = {node.name: node for node in half_nodes}
        frontier = [node for node in half_nodes if node.op in LAYER_OPS | PAIR_OPS or node.domain or _reads_table(node)]
        while frontier:
            node = frontier.pop()
            if node.name in unreached:
                del unreached[node.name]
                frontier += [writer for each in float_tensors(node) for writer in each.inputs]
                frontier += [reader for each in float_tensors(node) if each.inputs for reader in each.outputs]
        self._keep(unreached.values(), "no gain: lies between fp32 tensors, with no layer to speed up")

    def _keep_quantized_chains(self) -> None:
        for chain in quantized_chains(self._graph):
            kept = [node.name for node in chain if node.name in self.reasons]
            if reason := need_for_fp32(chain, self._half):
                self._keep(chain, reason)
            elif kept:
                self._keep(chain, f"quantized: in one chain with '{kept[0]}'")

    def _keep(self, nodes: Iterable[gs.Node], reason: str) -> None:
        for node in nodes:
            takes_any_type = node.op in TYPE_BLIND_OPS and element_type(node.outputs[0]) != FLOAT
            if float_tensors(node) and not takes_any_type:
                self.reasons.setdefault(node.name, reason)

    def _peak(self, tensor: gs.Tensor) -> float:
        """The tensor's largest finite magnitude, or 0 if that is unknown. An infinity is a mask, and fits any type."""
        if element_type(tensor) != FLOAT:
            return 0.0
        if tensor.name not in self._peaks and (values := values_of(tensor)) is not None:
            finite = np.isfinite(values)
            peak = max(values.max(initial=0, where=finite), -values.min(initial=0, where=finite))
            self._peaks[tensor.name] = float(peak)
        peak = self._peaks.get(tensor.name, 0.0)
        return peak if np.isfinite(peak) else 0.0


def _is_integer(tensor: gs.Tensor) -> bool:
    return "INT" in onnx.TensorProto.DataType.Name(element_type(tensor))


def _path_to_divisions(start: gs.Node) -> list[gs.Node]:
    """`start`, and the nodes through which its result could guard a division, with those divisions."""
    path = []
    frontier = [start]
    while frontier:
        node = frontier.pop()
        path.append(node)
        if node.op in GUARD_OPS:
            readers = node.outputs[0].outputs
            frontier += [each for each in readers if each.op in GUARD_OPS | DIVIDING_OPS and each not in path]
    return path


def _reads_table(node: gs.Node) -> bool:
    return node.op == "Gather" and isinstance(node.inputs[0], gs.Constant)
