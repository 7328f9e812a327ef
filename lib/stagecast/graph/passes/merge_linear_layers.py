"""Two Gemms in a row as one, where that multiplies no more. Exact up to rounding.

A convolution that a projection follows, with no activation between them, is the usual case.
"""

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, is_private, linear_weights, nodes_of, producer, remove_node


def merge_linear_layers(graph: gs.Graph) -> int:
    return sum(_merge(graph, node) for node in nodes_of(graph, "Gemm"))


def _merge(graph: gs.Graph, second: gs.Node) -> bool:
    first = producer(second.inputs[0], "Gemm")
    if first is None or not is_private(graph, first.outputs[0]):
        return False
    earlier, later = linear_weights(first), linear_weights(second)
    if earlier is None or later is None:
        return False
    (first_weight, first_bias), (second_weight, second_bias) = earlier, later
    inputs, outputs = len(first_weight), second_weight.shape[1]
    if inputs * outputs > first_weight.size + second_weight.size:
        return False

    # A Gemm's bias may have any shape that broadcasts.
    middle = np.zeros(len(second_weight), second_weight.dtype)
    bias = (middle if first_bias is None else middle + first_bias) @ second_weight
    if second_bias is not None:
        bias = bias + second_bias
    source, result = first.inputs[0], second.outputs[0]
    remove_node(first)
    remove_node(second)
    add_node(graph, "Gemm", f"{first.name}+{second.name}", [source, first_weight @ second_weight, bias], [result])
    return True
