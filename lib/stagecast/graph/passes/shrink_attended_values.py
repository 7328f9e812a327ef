"""An attention's values divided by a power of two and its result multiplied by it, where their sum could overflow.

TensorRT-RTX's fused attention sums the weighed values in fp16, and divides by the sum of the weights only afterwards.
If a query attends to all keys alike, that sum is the number of keys times the result, which no tensor of the graph
shows. Exact, except for values so small beside the largest that they become subnormal.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.attention import attention_shares
from stagecast.graph.passes.graph import add_node, element_type, nodes_of, replace_write

LARGEST = float(np.finfo(np.float16).max)
DYNAMIC_KEYS = 4096  # assumed where the graph does not fix their number
SMALLEST_FACTOR = 2**-15  # whose inverse fp16 still holds


def largest_sums(graph: gs.Graph, peaks: Mapping[str, float]) -> dict[str, float]:
    """By the name of each attention's second product: the most that it sums, with values of these magnitudes."""
    sums = {}
    for product, slot in _products_with_values(graph):
        shares, values = product.inputs[1 - slot], product.inputs[slot]
        keys = shares.shape[-1] if shares.shape else None
        sums[product.name] = peaks.get(values.name, 0) * (keys if isinstance(keys, int) else DYNAMIC_KEYS)
    return sums


def shrink_attended_values(graph: gs.Graph, sums: Mapping[str, float]) -> int:
    """`sums` is from `largest_sums` on the fp32 graph, since retyping renames some tensors."""
    return sum(
        _rewrite(graph, product, slot, sums.get(product.name, 0)) for product, slot in _products_with_values(graph)
    )


def shrunk(graph: gs.Graph, name: str, values: gs.Tensor, factor: float) -> gs.Tensor:
    """The values times `factor`. The Max changes none of them, but TensorRT-RTX moves a bare Mul past the sum."""
    scaled = add_node(graph, "Mul", f"{name}/shrink", [values, np.float16(factor)])
    result = add_node(graph, "Max", f"{name}/shrunk", [scaled, np.float16(-np.inf)])
    result.dtype, result.shape = values.dtype, values.shape
    return result


def _products_with_values(graph: gs.Graph) -> list[tuple[gs.Node, int]]:
    """Each attention's second product, and which of its two inputs the values are."""
    all_shares = {each.name for softmax in nodes_of(graph, "Softmax") for each in attention_shares(softmax)}
    products = [node for node in nodes_of(graph, "MatMul", "Einsum") if len(node.inputs) == 2]
    return [(node, slot) for node in products for slot in (0, 1) if node.inputs[1 - slot].name in all_shares]


def _rewrite(graph: gs.Graph, product: gs.Node, slot: int, largest_sum: float) -> bool:
    values = product.inputs[slot]
    if element_type(values) != onnx.TensorProto.FLOAT16 or largest_sum <= LARGEST:
        return False
    factor = max(2.0 ** -math.ceil(math.log2(largest_sum / LARGEST)), SMALLEST_FACTOR)

    result = product.outputs[0]
    small_result = gs.Variable(f"{result.name}/shrunk", result.dtype, result.shape)
    product.inputs[slot] = shrunk(graph, product.name, values, factor)
    replace_write(result, small_result)
    add_node(graph, "Mul", f"{product.name}/restore", [small_result, np.float16(1 / factor)], [result])
    return True
