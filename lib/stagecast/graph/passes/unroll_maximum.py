"""A ReduceMax over a short axis that is not the last, as an elementwise Max of slices.

TensorRT-RTX runs such a reduction at less than a tenth of the memory's speed, whereas it fuses the
slices and the Max into one kernel. Exact to the bit.
"""

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, nodes_of, remove_node, values_of

LONGEST_AXIS = 64


def unroll_maximum(graph: gs.Graph) -> int:
    return sum(_unroll(graph, node) for node in nodes_of(graph, "ReduceMax"))


def _unroll(graph: gs.Graph, node: gs.Node) -> bool:
    source = node.inputs[0]
    result = node.outputs[0]
    axes = values_of(node.inputs[1]) if len(node.inputs) > 1 else None
    is_float = getattr(source.dtype, "kind", "") == "f"
    if axes is None or axes.size != 1 or not source.shape or not is_float:
        return False
    axis = axes.item() % len(source.shape)
    length = source.shape[axis]
    if axis == len(source.shape) - 1 or not isinstance(length, int) or not 2 <= length <= LONGEST_AXIS:
        return False
    remove_node(node)
    slices = add_node(graph, "Split", f"{node.name}/slices", [source, [1] * length], length, axis=axis)
    if node.attrs.get("keepdims", 1):
        add_node(graph, "Max", f"{node.name}/unrolled", slices, [result])
    else:
        largest = add_node(graph, "Max", f"{node.name}/unrolled", slices)
        add_node(graph, "Squeeze", f"{node.name}/squeeze", [largest, [axis]], [result])
    return True
