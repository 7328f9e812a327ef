"""Nodes whose inputs are all constants, computed once here. The exporter folds only small constants.

The two passes differ in which nodes they take and in what computes them. `fold_weights` meets every weight of a
model, so it works in NumPy, one node at a time. `fold_constants` meets any operator, so it asks ONNX Runtime.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import element_type, is_output, remove_node

WEIGHT_OPS = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Mul"}
MOST_BYTES = 16 << 20  # of one tensor that `fold_constants` stores
# The first two say how a weight is quantized. A broadcast is free in a kernel, but would take room in the file.
_KEPT_OPS = {"QuantizeLinear", "DequantizeLinear", "Expand", "Tile"}


def fold_weights(graph: gs.Graph) -> int:
    """Reshape, cut and scale constants, and compute whatever constants give in float64. Exact to the bit.

    A layer whose weight is computed is neither folded nor quantized, and TensorRT has no float64.
    """
    in_float64 = _leading_to_float64(graph)

    def is_wanted(node: gs.Node) -> bool:
        has_every_input = bool(node.inputs) and all(tensor.name for tensor in node.inputs)
        return has_every_input and (node.op in WEIGHT_OPS or node.name in in_float64)

    nodes = _nodes_on_constants(graph, is_wanted)
    for node in nodes:
        _replace([node], list(node.outputs), _run_in_numpy(node, graph.opset))
    return len(nodes)


def fold_constants(graph: gs.Graph) -> int:
    """Compute the rest, such as a window's mask or resized position embeddings. The values are ONNX Runtime's.

    TensorRT-RTX would compute some of them again in every call.
    """
    nodes = _nodes_on_constants(graph, _is_worth_storing)
    names = {node.name for node in nodes}
    written = [tensor for node in nodes for tensor in node.outputs]
    results = [tensor for tensor in written if any(reader.name not in names for reader in tensor.outputs)]
    if not results:
        return 0
    from stagecast.graph.passes.sessions import ExactSession  # loads ONNX Runtime

    values = ExactSession(gs.Graph(nodes, [], results, opset=graph.opset)).run({})
    _replace(nodes, results, values)
    return len(nodes)


def _nodes_on_constants(graph: gs.Graph, is_wanted: Callable[[gs.Node], bool]) -> list[gs.Node]:
    """The wanted nodes that read only constants and each other's results, in the graph's order."""
    nodes = []
    known = {""}  # the name of an optional input that is left out
    for node in graph.nodes:
        is_ready = all(isinstance(tensor, gs.Constant) or tensor.name in known for tensor in node.inputs)
        writes_output = any(is_output(graph, tensor) for tensor in node.outputs)
        if is_ready and not writes_output and not node.domain and is_wanted(node):
            nodes.append(node)
            known.update(tensor.name for tensor in node.outputs)
    return nodes


def _replace(nodes: list[gs.Node], results: list[gs.Variable], values: list[np.ndarray]) -> None:
    for node in nodes:
        remove_node(node)
    for tensor, value in zip(results, values, strict=True):
        tensor.to_constant(value)


def _is_worth_storing(node: gs.Node) -> bool:
    return node.op not in _KEPT_OPS and all(_is_small(tensor) for tensor in node.outputs)


def _is_small(tensor: gs.Variable) -> bool:
    """False where the size is not known."""
    is_static = tensor.shape is not None and all(isinstance(size, int) for size in tensor.shape)
    if not is_static or tensor.type != "tensor_type" or not hasattr(tensor.dtype, "itemsize"):
        return False
    return math.prod(tensor.shape) * tensor.dtype.itemsize <= MOST_BYTES


def _leading_to_float64(graph: gs.Graph) -> set[str]:
    """The nodes that read or write float64, and all that they depend on."""
    names: set[str] = set()
    for node in reversed(graph.nodes):
        is_float64 = any(element_type(tensor) == onnx.TensorProto.DOUBLE for tensor in (*node.inputs, *node.outputs))
        if is_float64 or any(reader.name in names for tensor in node.outputs for reader in tensor.outputs):
            names.add(node.name)
    return names


def _run_in_numpy(node: gs.Node, opset: int) -> list[np.ndarray]:
    from onnx.reference import ReferenceEvaluator  # slow to import

    feeds = {f"in{slot}": tensor.values for slot, tensor in enumerate(node.inputs)}
    outputs = [tensor.name for tensor in node.outputs]
    attributes = {key: _as_attribute(value) for key, value in node.attrs.items()}
    single = onnx.helper.make_node(node.op, list(feeds), outputs, **attributes)
    results = ReferenceEvaluator(single, opsets={"": opset}).run(None, feeds)
    return [np.array(values, order="C") for values in results]


def _as_attribute(value: Any) -> Any:
    return onnx.numpy_helper.from_array(value.values) if isinstance(value, gs.Constant) else value
