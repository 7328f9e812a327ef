"""A Where whose condition is the same everywhere, at every size, replaced by the operand that it picks. Exact.

Libraries build a mask that hides nothing when they are exported, since they may not look at its values then. It is
too large to fold, or has a dynamic shape, so what is followed here is only the one value that it holds.
"""

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import has_shape_of, producer, values_of

# Every element of their result is an element of their first input.
COPYING_OPS = {"Expand", "Tile", "Reshape", "Unsqueeze", "Squeeze", "Transpose", "Slice", "Gather", "Identity"}


def remove_idle_masks(graph: gs.Graph) -> int:
    flags: dict[str, bool] = {}  # by name, the tensors that hold only 1 (True) or only 0 (False)
    removed = 0
    for node in graph.nodes:
        inputs = [flags.get(tensor.name, _constant_flag(tensor)) for tensor in node.inputs]
        flag = _flag_of(node, inputs)
        if flag is not None:
            flags[node.outputs[0].name] = flag
        if node.op == "Where" and inputs[0] is not None:
            picked = node.inputs[1 if inputs[0] else 2]
            if has_shape_of(picked, node.outputs[0]):  # otherwise the Where also broadcasts it
                node.op = "Identity"
                node.inputs = [picked]
                removed += 1
    return removed


def _constant_flag(tensor: gs.Tensor) -> bool | None:
    if not isinstance(tensor, gs.Constant) or np.dtype(tensor.dtype).kind not in "bi":
        return None
    for flag in (False, True):
        if (tensor.values == flag).all():
            return flag
    return None


def _flag_of(node: gs.Node, inputs: list[bool | None]) -> bool | None:
    """The one value that the node's result holds, given those of its inputs. None stands for unknown."""
    if node.op in COPYING_OPS or node.op in ("Cast", "ReduceMax", "ReduceMin"):
        return inputs[0]
    if node.op == "ConstantOfShape" and "value" in node.attrs:
        return _constant_flag(node.attrs["value"])
    if node.op == "GreaterOrEqual" and inputs[1] is False and _counts_up(node.inputs[0]):
        return True
    if None in inputs:
        return None
    if node.op == "Not":
        return not inputs[0]
    if node.op == "Greater":
        return inputs == [True, False]
    if node.op == "And":
        return all(inputs)
    if node.op == "Or":
        return any(inputs)
    return None


def _counts_up(tensor: gs.Tensor) -> bool:
    """Whether it holds positions, none of which is negative."""
    while node := producer(tensor, *COPYING_OPS, "Add"):
        if node.op == "Add" and not _is_not_negative(node.inputs[1]):
            return False
        tensor = node.inputs[0]
    node = producer(tensor, "Range")
    return node is not None and _is_not_negative(node.inputs[0]) and _is_not_negative(node.inputs[2])


def _is_not_negative(tensor: gs.Tensor) -> bool:
    values = values_of(tensor)
    return values is not None and bool((values >= 0).all())
