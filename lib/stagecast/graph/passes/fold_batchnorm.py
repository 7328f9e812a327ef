"""BatchNormalization folded into the layer before it.

In inference it is `x * scale + shift` per channel. Both move into the constant weights of a Conv,
ConvTranspose, Gemm or MatMul that nothing else reads, also across a Transpose. Anywhere else they
become a Mul and an Add. Exact up to rounding.
"""

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, constant_weights, is_private, producer, remove_node, values_of


def fold_batchnorm(graph: gs.Graph) -> int:
    folded = 0
    for norm in [node for node in graph.nodes if node.op == "BatchNormalization"]:
        source, *parameters = norm.inputs
        if norm.attrs.get("training_mode") or source.shape is None:
            continue
        if any(values_of(tensor) is None for tensor in parameters):
            continue
        gamma, beta, mean, variance = (tensor.values.astype(np.float64) for tensor in parameters)
        scale = gamma / np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
        shift = beta - mean * scale
        result = norm.outputs[0]
        remove_node(norm)
        if _fold_into_producer(graph, source, 1, scale, shift):
            add_node(graph, "Identity", norm.name, [source], [result])
        else:
            per_channel = [-1] + [1] * (len(source.shape) - 2)
            scale, shift = (each.reshape(per_channel).astype(source.dtype) for each in (scale, shift))
            scaled = add_node(graph, "Mul", f"{norm.name}/scale", [source, scale])
            add_node(graph, "Add", f"{norm.name}/shift", [scaled, shift], [result])
        folded += 1
    return folded


def _fold_into_producer(graph: gs.Graph, tensor: gs.Tensor, axis: int, scale: np.ndarray, shift: np.ndarray) -> bool:
    """Make `tensor`, which nothing reads, carry the scale and shift along `axis`."""
    layer = producer(tensor, "Conv", "ConvTranspose", "Gemm", "MatMul", "Transpose", "Add")
    if layer is None or tensor.outputs or tensor in graph.outputs or tensor.shape is None:
        return False
    if layer.op in ("Transpose", "Add"):
        return _fold_through(graph, layer, axis, scale, shift)
    if (weights := constant_weights(layer)) is None:
        return False
    weight, bias = weights
    if layer.op == "MatMul":
        if weight.ndim != 2 or axis != len(tensor.shape) - 1:
            return False
        product = add_node(
            graph, "MatMul", f"{layer.name}/scaled", [layer.inputs[0], (weight * scale).astype(weight.dtype)]
        )
        add_node(graph, "Add", f"{layer.name}/bias", [product, shift.astype(weight.dtype)], [tensor])
        remove_node(layer)
        return True
    if axis != 1:
        return False
    spatial = [1] * (weight.ndim - 2)
    if layer.op == "ConvTranspose":  # its weight is [in, out / groups, ...]
        groups = layer.attrs.get("group", 1)
        factor = np.repeat(scale.reshape(groups, -1), len(weight) // groups, axis=0).reshape(len(weight), -1, *spatial)
    elif layer.op == "Conv" or layer.attrs.get("transB"):
        factor = scale.reshape(-1, 1, *spatial)
    else:
        factor = scale
    beta = layer.attrs.pop("beta", 1.0)
    new_bias = shift if bias is None else bias * beta * scale + shift
    layer.inputs = [
        layer.inputs[0],
        gs.Constant(f"{layer.name}:weight", (weight * factor).astype(weight.dtype)),
        gs.Constant(f"{layer.name}:bias", new_bias.astype(weight.dtype)),
    ]
    return True


def _fold_through(graph: gs.Graph, node: gs.Node, axis: int, scale: np.ndarray, shift: np.ndarray) -> bool:
    """Fold across a Transpose, or into the bias that an Add gives to a MatMul."""
    inputs = sorted(node.inputs, key=lambda tensor: isinstance(tensor, gs.Constant))
    if not is_private(graph, inputs[0]):
        return False
    if node.op == "Transpose":
        if "perm" not in node.attrs:
            return False
        axis = node.attrs["perm"][axis]
    else:
        bias = values_of(inputs[1])
        if bias is None or bias.shape != scale.shape or not producer(inputs[0], "MatMul"):
            return False
        shift = bias * scale + shift
    node.inputs.clear()
    folded = _fold_into_producer(graph, inputs[0], axis, scale, shift)
    if folded and node.op == "Add":
        node.op, inputs = "Identity", inputs[:1]
    node.inputs = inputs
    return folded
