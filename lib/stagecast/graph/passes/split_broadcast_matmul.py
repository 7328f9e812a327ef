"""A product with a concatenation of which one part is a broadcast, as in PointNet's global feature.

`[x, expand(m)] @ W + b` becomes `x @ W_x + (m @ W_m + b)`: the broadcast is never written, and its
product is taken once instead of once a row. Exact up to rounding.
"""

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, is_private, producer, remove_node, values_of


def split_broadcast_matmul(graph: gs.Graph) -> int:
    return sum(_split(graph, node) for node in [node for node in graph.nodes if node.op == "MatMul"])


def _split(graph: gs.Graph, product: gs.Node) -> bool:
    concat, weight = producer(product.inputs[0], "Concat"), values_of(product.inputs[1])
    if concat is None or weight is None or weight.ndim != 2 or len(concat.inputs) != 2:
        return False
    shapes = [part.shape for part in concat.inputs]
    if None in shapes or concat.attrs["axis"] not in (-1, len(shapes[0]) - 1):
        return False
    sources = [_broadcast_source(part) for part in concat.inputs]
    if sum(source is not None for source in sources) != 1 or not isinstance(shapes[0][-1], int):
        return False
    small = 0 if sources[0] is not None else 1
    weights = weight[: shapes[0][-1]], weight[shapes[0][-1] :]
    rows = add_node(graph, "MatMul", f"{product.name}/rows", [concat.inputs[1 - small], weights[1 - small]])
    shared = add_node(graph, "MatMul", f"{product.name}/shared", [sources[small], weights[small]])

    result = product.outputs[0]
    following = result.outputs[0] if is_private(graph, result) else None
    if following and following.op == "Add" and values_of(following.inputs[1]) is not None:
        shared = add_node(graph, "Add", f"{product.name}/bias", [shared, following.inputs[1]])
        result = following.outputs[0]
        remove_node(following)
    remove_node(product)
    add_node(graph, "Add", f"{product.name}/sum", [rows, shared], [result])
    return True


def _broadcast_source(tensor: gs.Tensor) -> gs.Tensor | None:
    """The tensor that this one repeats along axes of size 1, the last axis aside."""
    node = producer(tensor, "Expand", "Tile")
    shape = node.inputs[0].shape if node else None
    if node is None or shape is None or len(shape) != len(tensor.shape) or shape[-1] != tensor.shape[-1]:
        return None
    repeats_singles = all(
        size in (1, full) and size is not None for size, full in zip(shape, tensor.shape, strict=True)
    )
    return node.inputs[0] if node.op == "Expand" or repeats_singles else None
