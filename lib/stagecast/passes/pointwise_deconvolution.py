"""A transposed convolution whose kernel equals its stride, as a 1x1 convolution.

Its output blocks do not overlap, so each is one row of a product, which DepthToSpace then spreads out.
A Relu that follows runs before the spreading, where TensorRT fuses it. Exact up to rounding.
"""

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.passes.graph import add_node, constant_weights, is_private, remove_node


def pointwise_deconvolution(graph: gs.Graph) -> int:
    return sum(_rewrite(graph, node) for node in [node for node in graph.nodes if node.op == "ConvTranspose"])


def _rewrite(graph: gs.Graph, node: gs.Node) -> bool:
    weights, attributes = constant_weights(node), node.attrs
    if weights is None or attributes.get("group", 1) != 1 or "output_shape" in attributes:
        return False
    weight, bias = weights
    size = weight.shape[-1]
    is_plain = not any([*attributes.get("pads", []), *attributes.get("output_padding", [])])
    is_plain &= set(attributes.get("dilations", [1])) == {1} and attributes.get("auto_pad", "NOTSET") == "NOTSET"
    if not is_plain or not list(weight.shape[2:]) == list(attributes.get("strides", [1, 1])) == [size, size]:
        return False

    source, result = node.inputs[0], node.outputs[0]
    remove_node(node)
    filters = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight), 1, 1)
    tensor = add_node(
        graph,
        "Conv",
        f"{node.name}/pointwise",
        [source, filters, *([] if bias is None else [np.tile(bias, size**2)])],
    )
    if size == 1:
        add_node(graph, "Identity", f"{node.name}/result", [tensor], [result])
        return True
    if is_private(graph, result) and (following := result.outputs[0]).op == "Relu":
        result = following.outputs[0]
        remove_node(following)
        tensor = add_node(graph, "Relu", f"{following.name}/early", [tensor])
    add_node(graph, "DepthToSpace", f"{node.name}/spread", [tensor], [result], blocksize=size, mode="DCR")
    return True
