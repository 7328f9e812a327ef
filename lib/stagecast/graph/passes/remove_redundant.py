"""Nodes and constants that change nothing, removed. Exact to the bit.

These are: Identity; an Expand to the same shape; a Cast to the type that a tensor has, or of a Cast that lost
nothing; a Transpose that keeps the order, or of a Transpose; a Mul or Div by exactly 1; and a constant equal to an
earlier one.
"""

import hashlib

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import (
    element_type,
    has_shape_of,
    is_output,
    is_private,
    is_scalar,
    producer,
    remove_node,
    replace_reads,
    replace_write,
    values_of,
)

_T = onnx.TensorProto
_WIDENINGS = {(_T.FLOAT16, _T.FLOAT), (_T.BFLOAT16, _T.FLOAT), (_T.FLOAT, _T.DOUBLE), (_T.INT32, _T.INT64)}


def remove_redundant(graph: gs.Graph) -> int:
    removed = 0
    for node in list(graph.nodes):
        removed += _skip_previous(node)
        if _changes_nothing(node):
            removed += _bypass(graph, node)
    return removed + _share_constants(graph)


def _skip_previous(node: gs.Node) -> bool:
    """Make a Cast of a lossless Cast, or a Transpose of a Transpose, read what the first one read."""
    previous = producer(node.inputs[0], node.op) if node.op in ("Cast", "Transpose") else None
    if previous is None:
        return False
    if node.op == "Transpose":
        if "perm" not in node.attrs or "perm" not in previous.attrs:
            return False
        node.attrs["perm"] = [previous.attrs["perm"][axis] for axis in node.attrs["perm"]]
    elif (element_type(previous.inputs[0]), previous.attrs["to"]) not in _WIDENINGS:
        return False
    node.inputs[0] = previous.inputs[0]
    return True


def _changes_nothing(node: gs.Node) -> bool:
    if node.op == "Expand":
        return has_shape_of(node.inputs[0], node.outputs[0])
    if node.op in ("Mul", "Div"):
        return is_scalar(node.inputs[1], 1)
    if node.op == "Transpose":
        return "perm" in node.attrs and list(node.attrs["perm"]) == sorted(node.attrs["perm"])
    return node.op == "Identity" or (node.op == "Cast" and node.attrs["to"] == element_type(node.inputs[0]))


def _bypass(graph: gs.Graph, node: gs.Node) -> bool:
    source = node.inputs[0]
    result = node.outputs[0]
    if not is_output(graph, result):
        remove_node(node)
        replace_reads(result, source)
        return True
    if source.inputs and is_private(graph, source):
        remove_node(node)
        replace_write(source, result)
        return True
    # A graph output needs a node of its own.
    node.op = "Identity"
    node.attrs = {}
    node.inputs = [source]
    return False


def _share_constants(graph: gs.Graph) -> int:
    first: dict[tuple[object, ...], gs.Constant] = {}
    shared = 0
    for tensor in graph.cleanup().tensors().values():
        values = values_of(tensor)
        if values is None or is_output(graph, tensor):
            continue
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        key = (element_type(tensor), *tensor.shape, hashlib.sha256(content.data).digest())
        kept = first.setdefault(key, tensor)
        if kept is not tensor:
            replace_reads(tensor, kept)
            shared += 1
    return shared
