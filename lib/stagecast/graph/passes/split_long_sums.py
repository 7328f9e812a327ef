"""A layer that sums very many products, as several layers on parts of its input channels, whose results are added.

TensorRT-RTX 1.5 sums in fp16, so the error grows with the root of the number of terms. Four parts halve it, and take a
fifth longer. Exact up to rounding.
"""

import math

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, constant_weights, nodes_of, remove_node

LONGEST_SUM = 6144  # its error is eight times that of rounding the operands, and verification allows ten
PART_TERMS = 4096
CHANNEL_TILE = 64


def split_long_sums(graph: gs.Graph) -> int:
    return sum(_rewrite(graph, layer) for layer in nodes_of(graph, "Conv", "Gemm", "MatMul"))


def _rewrite(graph: gs.Graph, layer: gs.Node) -> bool:
    if not _is_plain(layer):
        return False
    has_a_row_per_output = layer.op == "Conv" or layer.attrs.get("transB")
    weight_axis = 1 if has_a_row_per_output else 0
    weight_shape = layer.inputs[1].shape
    terms = math.prod(weight_shape) // weight_shape[1 - weight_axis]
    sizes = _part_sizes(weight_shape[weight_axis], terms)
    weights = constant_weights(layer) if len(sizes) > 1 else None
    if weights is None:
        return False

    weight, bias = weights
    source, result = layer.inputs[0], layer.outputs[0]
    name = layer.name
    remove_node(layer)
    layer.name = ""  # frees the name for the first part
    input_axis = 1 if layer.op == "Conv" else -1
    input_parts = add_node(graph, "Split", f"{name}/channels", [source, sizes], len(sizes), axis=input_axis)
    weight_parts = np.split(weight, np.cumsum(sizes[:-1]), weight_axis)
    addends = [
        add_node(graph, layer.op, f"{name}/part" if number else name, operands, **layer.attrs)
        for number, operands in enumerate(zip(input_parts, weight_parts, strict=True))
    ]
    if bias is not None:
        pixel_axes = [1] * (weight.ndim - 2)
        addends.append(bias.reshape(*bias.shape, *pixel_axes))
    total = addends[0]
    for addend in addends[1:-1]:
        total = add_node(graph, "Add", f"{name}/sum", [total, addend])
    add_node(graph, "Add", f"{name}/sum", [total, addends[-1]], [result])
    return True


def _is_plain(layer: gs.Node) -> bool:
    weight = layer.inputs[1]
    if not isinstance(weight, gs.Constant) or 0 in weight.shape:
        return False
    if layer.op == "Conv":
        return bool(layer.attrs.get("group", 1) == 1)
    return len(weight.shape) == 2 and not layer.attrs.get("transA") and layer.attrs.get("beta", 1) == 1


def _part_sizes(channels: int, terms: int) -> list[int]:
    if terms <= LONGEST_SUM:
        return [channels]
    parts = math.ceil(terms / PART_TERMS)
    size = math.ceil(channels / parts / CHANNEL_TILE) * CHANNEL_TILE
    return [min(size, channels - start) for start in range(0, channels, size)]
