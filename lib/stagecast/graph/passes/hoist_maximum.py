"""A ReduceMax moved ahead of the work that cannot change which element wins.

`max(relu(x + b))` becomes `relu(max(x) + b)` where `b` is the same along the reduced axes, so the
Relu and the Add run on the small tensor. Exact to the bit, since both are monotonic after rounding.
"""

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, is_private, nodes_of, producer, remove_node, values_of


def hoist_maximum(graph: gs.Graph) -> int:
    return sum(_hoist(graph, node) for node in nodes_of(graph, "ReduceMax"))


def _hoist(graph: gs.Graph, reduction: gs.Node) -> bool:
    axes = values_of(reduction.inputs[1]) if len(reduction.inputs) > 1 else None
    tensor = reduction.inputs[0]
    result = reduction.outputs[0]
    if axes is None or not axes.size or not tensor.shape:
        return False
    rank = len(tensor.shape)
    from_the_end = [axis % rank - rank for axis in axes.tolist()]

    passed: list[tuple[gs.Node, list[gs.Tensor]]] = []  # each node that the maximum moves past, with its other operands
    while is_private(graph, tensor) and (node := producer(tensor, "Relu", "Add")):
        varying = [each for each in node.inputs if not _is_uniform(each, from_the_end)]
        if len(varying) != 1 or len(varying[0].shape or ()) != rank:
            break
        tensor = varying[0]
        passed.append((node, [each for each in node.inputs if each is not tensor]))
    if not passed:
        return False

    remove_node(reduction)
    tensor = add_node(graph, "ReduceMax", f"{reduction.name}/early", [tensor, from_the_end], keepdims=1)
    for node, operands in reversed(passed):
        remove_node(node)
        tensor = add_node(graph, node.op, f"{node.name}/late", [tensor, *operands])
    if reduction.attrs.get("keepdims", 1):
        add_node(graph, "Identity", f"{reduction.name}/result", [tensor], [result])
    else:
        add_node(graph, "Squeeze", f"{reduction.name}/result", [tensor, from_the_end], [result])
    return True


def _is_uniform(tensor: gs.Tensor, axes: list[int]) -> bool:
    """Whether broadcasting repeats it along these axes, which are counted from the end."""
    shape = tensor.shape
    return shape is not None and all(-axis > len(shape) or shape[axis] == 1 for axis in axes)
