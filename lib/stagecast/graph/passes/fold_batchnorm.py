"""BatchNormalization folded into the layer before it.

In inference it is `x * scale + shift` per channel. Both move into the constant weights of a Conv,
ConvTranspose, Gemm or MatMul that nothing else reads, also across a Transpose. Anywhere else they
become a Mul and an Add. Exact up to rounding.
"""

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import (
    add_node,
    constant_weights,
    is_output,
    is_private,
    nodes_of,
    producer,
    remove_node,
    values_of,
)


def fold_batchnorm(graph: gs.Graph) -> int:
    folded = 0
    for norm in nodes_of(graph, "BatchNormalization"):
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
    """Change the layer that writes `tensor`, which nothing reads, to scale and shift it along `axis`, if it can."""
    layer = producer(tensor, "Conv", "ConvTranspose", "Gemm", "MatMul", "Transpose", "Add")
    if layer is None or tensor.outputs or is_output(graph, tensor) or tensor.shape is None:
        return False
    if layer.op in ("Transpose", "Add"):
        return _fold_through(graph, layer, axis, scale, shift)
    weights = constant_weights(layer)
    if weights is None:
        return False
    weight, bias = weights
    if layer.op == "MatMul":
        if weight.ndim != 2 or axis != len(tensor.shape) - 1:
            return False
        scaled_weight = (weight * scale).astype(weight.dtype)
        product = add_node(graph, "MatMul", f"{layer.name}/scaled", [layer.inputs[0], scaled_weight])
        add_node(graph, "Add", f"{layer.name}/bias", [product, shift.astype(weight.dtype)], [tensor])
        remove_node(layer)
        return True
    if axis != 1:
        return False
    factor = _weight_factor(layer, weight, scale)
    beta = layer.attrs.pop("beta", 1.0)
    new_bias = shift if bias is None else bias * beta * scale + shift
    layer.inputs = [
        layer.inputs[0],
        gs.Constant(f"{layer.name}:weight", (weight * factor).astype(weight.dtype)),
        gs.Constant(f"{layer.name}:bias", new_bias.astype(weight.dtype)),
    ]
    return True


def _weight_factor(layer: gs.Node, weight: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The scale of each output channel, in a shape that broadcasts against the weight."""
    spatial = [1] * (weight.ndim - 2)
    if layer.op == "ConvTranspose":  # its weight is [in, out / groups, ...]
        groups = layer.attrs.get("group", 1)
        by_input_channel = np.repeat(scale.reshape(groups, -1), len(weight) // groups, axis=0)
        return by_input_channel.reshape(len(weight), -1, *spatial)
    if layer.op == "Conv" or layer.attrs.get("transB"):  # [out, in, ...]
        return scale.reshape(-1, 1, *spatial)
    return scale  # [in, out]


def _fold_through(graph: gs.Graph, node: gs.Node, axis: int, scale: np.ndarray, shift: np.ndarray) -> bool:
    """Fold across a Transpose, or into the bias that an Add gives to a MatMul."""
    inputs = sorted(node.inputs, key=lambda tensor: isinstance(tensor, gs.Constant))  # the bias last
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
    node.inputs.clear()  # for the moment, since only a tensor that nothing reads may be changed
    folded = _fold_into_producer(graph, inputs[0], axis, scale, shift)
    if folded and node.op == "Add":
        node.op = "Identity"
        inputs = inputs[:1]
    node.inputs = inputs
    return folded
