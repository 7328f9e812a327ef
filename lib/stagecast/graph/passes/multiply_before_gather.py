"""A linear layer on K gathered rows, as a sparse convolution is, with the product taken before the gather.

`gather(x, table).flatten(1) @ W` writes K copies of each row and reads them again. Instead each row is multiplied by
all K parts of W, and the gather picks the products that the table names and adds them up in the same kernel. Absent
neighbours, which all name one row, then cost no reading. Exact up to rounding.
"""

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, is_private, linear_weights, nodes_of, producer, remove_node

FEWEST_NEIGHBOURS, MOST_NEIGHBOURS = 8, 32


def multiply_before_gather(graph: gs.Graph) -> int:
    return sum(_rewrite(graph, node) for node in nodes_of(graph, "Gemm", "MatMul"))


def _rewrite(graph: gs.Graph, product: gs.Node) -> bool:
    gather = _flattened_gather(graph, product.inputs[0])
    weights = linear_weights(product)
    if gather is None or weights is None:
        return False
    rows, table = gather.inputs
    weight, bias = weights
    neighbours = table.shape[1]
    in_channels, out_channels = rows.shape[1], weight.shape[1]
    if len(weight) != neighbours * in_channels:
        return False
    # The products must take no more memory than the gathered rows did.
    if out_channels > in_channels or not _has_as_many_rows(rows, table):
        return False

    name = product.name
    result = product.outputs[0]
    remove_node(product)
    product.name = ""  # frees the name for the new MatMul
    side_by_side = weight.reshape(neighbours, in_channels, out_channels).transpose(1, 0, 2).reshape(in_channels, -1)
    products = add_node(graph, "MatMul", name, [rows, side_by_side])
    products = add_node(graph, "Reshape", f"{name}/products", [products, [-1, out_channels]])
    firsts = add_node(graph, "Mul", f"{name}/first_place", [table, np.array(neighbours, table.dtype)])
    places = add_node(graph, "Add", f"{name}/places", [firsts, np.arange(neighbours, dtype=table.dtype)])
    picked = add_node(graph, "Gather", f"{name}/pick", [products, places])
    # TensorRT-RTX fuses a sum of slices into the gather, but runs a ReduceSum at a fraction of the memory's speed.
    terms = add_node(graph, "Split", f"{name}/terms", [picked, [1] * neighbours], neighbours, axis=1)
    total = add_node(graph, "Sum", f"{name}/sum", terms if bias is None else [*terms, bias])
    add_node(graph, "Squeeze", f"{name}/squeeze", [total, [1]], [result])
    return True


def _flattened_gather(graph: gs.Graph, tensor: gs.Tensor) -> gs.Node | None:
    """The Gather of a matrix's rows by a table [rows, neighbours], which only this tensor reads."""
    flatten = producer(tensor, "Reshape", "Flatten")
    gather = producer(flatten.inputs[0], "Gather") if flatten else None
    if gather is None or gather.attrs.get("axis", 0) or not is_private(graph, tensor):
        return None
    rows, table = gather.inputs
    readers = [reader for reader in gather.outputs[0].outputs if reader.op != "Shape"]
    if len(readers) > 1 or any(len(each.shape or ()) != 2 for each in (rows, table, tensor)):
        return None
    is_static = isinstance(rows.shape[1], int) and isinstance(table.shape[1], int)
    return gather if is_static and FEWEST_NEIGHBOURS <= table.shape[1] <= MOST_NEIGHBOURS else None


def _has_as_many_rows(rows: gs.Tensor, table: gs.Tensor) -> bool:
    """Not counting the rows of zeros that a Pad adds for absent neighbours."""
    padding = producer(rows, "Pad")
    shape = (padding.inputs[0] if padding else rows).shape
    return bool(shape) and shape[0] is not None and shape[0] == table.shape[0]
