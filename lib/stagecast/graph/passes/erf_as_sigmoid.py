"""1 + erf(z) in fp16, as in GELU, as twice the sigmoid of a polynomial.

TensorRT-RTX computes Erf in fp32, and as part of the product before it, which then takes over twice as long. The
approximation is within 0.00007, where fp16 rounds Erf's own result by up to 0.00024.
"""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, element_type, is_private, is_scalar, nodes_of, producer

# Of z, z^3 and z^5: a minimax fit up to LIMIT, beyond which fp16 holds only 0 or 2.
LINEAR, CUBIC, QUINTIC = 2.25603, 0.208882, -0.00385995
LIMIT = 4
INNER_FACTOR = 2**-0.5


def erf_as_sigmoid(graph: gs.Graph) -> int:
    return sum(_rewrite(graph, erf) for erf in nodes_of(graph, "Erf"))


def _rewrite(graph: gs.Graph, erf: gs.Node) -> bool:
    if element_type(erf.outputs[0]) != onnx.TensorProto.FLOAT16 or not is_private(graph, erf.outputs[0]):
        return False
    addition = erf.outputs[0].outputs[0]
    if addition.op != "Add" or not any(is_scalar(each, 1) for each in addition.inputs):
        return False

    def apply(op: str, *operands: gs.Tensor | float) -> gs.Tensor:
        inputs = [each if isinstance(each, gs.Tensor) else np.float16(each) for each in operands]
        return add_node(graph, op, f"{erf.name}/{op}", inputs)

    # GELU's two constant factors are taken in. Two more nodes in this chain can double the time of the product.
    x, scale = erf.inputs[0], 1.0
    if unscaled := _scaled_by(producer(x, "Mul", "Div"), INNER_FACTOR):
        x, scale = unscaled, INNER_FACTOR
    clipped = apply("Clip", x, -LIMIT / scale, LIMIT / scale)
    square = apply("Mul", clipped, clipped)
    factor = apply("Add", apply("Mul", square, QUINTIC * scale**5), CUBIC * scale**3)
    factor = apply("Add", apply("Mul", square, factor), LINEAR * scale)
    argument = apply("Mul", clipped, factor)

    total = addition.outputs[0]
    if is_private(graph, total) and _scaled_by(total.outputs[0], 0.5):
        add_node(graph, "Sigmoid", f"{erf.name}/Sigmoid", [argument], total.outputs[0].outputs)
    else:
        add_node(graph, "Mul", f"{addition.name}/twice", [apply("Sigmoid", argument), np.float16(2)], [total])
    return True


def _scaled_by(node: gs.Node | None, factor: float) -> gs.Tensor | None:
    """The tensor that the node multiplies by this constant, if that is all that it does."""
    if node is None or node.op not in ("Mul", "Div"):
        return None
    wanted = float(np.float16(factor if node.op == "Mul" else 1 / factor))
    orders = [node.inputs, node.inputs[::-1]] if node.op == "Mul" else [node.inputs]
    return next((tensor for tensor, other in orders if is_scalar(other, wanted)), None)
