"""A product with a concatenation of which one part is a broadcast, as in PointNet's global feature.

`[x, expand(m)] @ W + b` becomes `x @ W_x + (m @ W_m + b)`: the broadcast is never written, and its
product is taken once instead of once a row. Exact up to rounding.
"""

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, is_private, nodes_of, producer, remove_node, values_of


def split_broadcast_matmul(graph: gs.Graph) -> int:
    return sum(_split(graph, node) for node in nodes_of(graph, "MatMul"))


def _split(graph: gs.Graph, product: gs.Node) -> bool:
    concat = producer(product.inputs[0], "Concat")
    weight = values_of(product.inputs[1])
    if concat is None or weight is None or weight.ndim != 2 or len(concat.inputs) != 2:
        return False
    shapes = [part.shape for part in concat.inputs]
    if None in shapes or concat.attrs["axis"] not in (-1, len(shapes[0]) - 1):
        return False
    sources = [_broadcast_source(part) for part in concat.inputs]
    if sum(source is not None for source in sources) != 1 or not isinstance(shapes[0][-1], int):
        return False
    broadcast, full = (0, 1) if sources[0] is not None else (1, 0)
    first_width = shapes[0][-1]
    weights = weight[:first_width], weight[first_width:]
    rows = add_node(graph, "MatMul", f"{product.name}/rows", [concat.inputs[full], weights[full]])
    shared = add_node(graph, "MatMul", f"{product.name}/shared", [sources[broadcast], weights[broadcast]])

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
    if node is None:
        return None
    source = node.inputs[0]
    if source.shape is None or len(source.shape) != len(tensor.shape) or source.shape[-1] != tensor.shape[-1]:
        return None
    # A Tile is a broadcast only if every axis that it repeats has size 1.
    sizes = zip(source.shape, tensor.shape, strict=True)
    is_broadcast = node.op == "Expand" or all(size is not None and size in (1, full) for size, full in sizes)
    return source if is_broadcast else None
