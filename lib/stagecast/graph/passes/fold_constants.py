"""Whatever is computed from constants alone, such as a window's mask or resized position embeddings, done once here.

The exporter folds only small constants, and TensorRT-RTX computes some of the others again in every call. ONNX Runtime
does the work, so the values are those that the graph gave there.
"""

import math

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import is_output, remove_node

MOST_BYTES = 16 << 20  # of one tensor
# The first two say how a weight is quantized. A broadcast is free in a kernel, but would take room in the file.
_KEPT_OPS = {"QuantizeLinear", "DequantizeLinear", "Expand", "Tile"}


def fold_constants(graph: gs.Graph) -> int:
    nodes = _nodes_on_constants(graph)
    names = {node.name for node in nodes}
    results = [
        tensor
        for node in nodes
        for tensor in node.outputs
        if any(reader.name not in names for reader in tensor.outputs)
    ]
    if not results:
        return 0
    from stagecast.graph.sessions import ExactSession  # loads ONNX Runtime

    values = ExactSession(gs.Graph(nodes, [], results, opset=graph.opset)).run({})
    for node in nodes:
        remove_node(node)
    for tensor, value in zip(results, values, strict=True):
        tensor.to_constant(value)
    return len(nodes)


def _nodes_on_constants(graph: gs.Graph) -> list[gs.Node]:
    nodes, known = [], set()
    for node in graph.nodes:
        is_ready = all(isinstance(each, gs.Constant) or each.name in known or not each.name for each in node.inputs)
        if is_ready and not node.domain and node.op not in _KEPT_OPS and _can_be_stored(graph, node):
            nodes.append(node)
            known.update(tensor.name for tensor in node.outputs)
    return nodes


def _can_be_stored(graph: gs.Graph, node: gs.Node) -> bool:
    for tensor in node.outputs:
        is_static = tensor.shape is not None and all(isinstance(size, int) for size in tensor.shape)
        if is_output(graph, tensor) or not is_static or tensor.type != "tensor_type":
            return False
        if not hasattr(tensor.dtype, "itemsize") or math.prod(tensor.shape) * tensor.dtype.itemsize > MOST_BYTES:
            return False
    return True
