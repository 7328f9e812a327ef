"""The mechanics of mixed precision: give each node its type, and put one Cast on each crossing."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, element_type, values_of

FLOAT = onnx.TensorProto.FLOAT
# These read any float type, so a Cast in front of them would be wasted.
TYPE_BLIND_OPS = {"Shape", "Size", "Cast"}
_DRAWING_OPS = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "EyeLike",
    "Constant",
}


def float_tensors(node: gs.Node) -> list[gs.Tensor]:
    return [tensor for tensor in (*node.inputs, *node.outputs) if element_type(tensor) == FLOAT]


def supports(node: gs.Node, half: int, opset: int) -> bool:
    """Whether the operator can take its data and give its results in the half type."""
    if node.domain or node.op in _DRAWING_OPS:
        return False
    schema = onnx.defs.get_schema(node.op, opset)
    slots = [(schema.inputs, 0, tensor) for tensor in node.inputs[:1]]
    slots += [(schema.outputs, slot, tensor) for slot, tensor in enumerate(node.outputs)]
    return all(_allows(formals, slot, half) for formals, slot, tensor in slots if element_type(tensor) == FLOAT)


def _allows(formals: Any, slot: int, half: int) -> bool:
    formal = formals[min(slot, len(formals) - 1)]  # the last may be variadic
    return f"tensor({onnx.TensorProto.DataType.Name(half).lower()})" in formal.types


def retype(graph: gs.Graph, half: int, islands: Collection[str], half_borders: Collection[str]) -> None:
    """Run every node outside `islands` in the half type.

    An input or output stays fp32 unless it is in `half_borders` and the nodes beside it are half.
    """
    dtype = onnx.helper.tensor_dtype_to_np_dtype(half)
    floats = {name for name, tensor in graph.tensors().items() if element_type(tensor) == FLOAT}
    fixed_outputs = {tensor.name for tensor in graph.outputs} - set(half_borders)
    twins: dict[tuple[str, int], gs.Tensor] = {}

    def in_type(tensor: gs.Tensor, wanted: int) -> gs.Tensor:
        if element_type(tensor) == wanted:
            return tensor
        if (key := (tensor.name, wanted)) not in twins:
            name = f"{tensor.name}/{onnx.TensorProto.DataType.Name(wanted).lower()}"
            if (values := values_of(tensor)) is not None:
                twins[key] = gs.Constant(name, values.astype(dtype))
            else:
                result = gs.Variable(f"{name}:0", onnx.helper.tensor_dtype_to_np_dtype(wanted), tensor.shape)
                twins[key] = add_node(graph, "Cast", name, [tensor], [result], to=wanted)
        return twins[key]

    for tensor in graph.inputs:
        if tensor.name in half_borders and tensor.name in floats and all(n.name not in islands for n in tensor.outputs):
            tensor.dtype = dtype

    for node in list(graph.nodes):
        in_sea = node.name not in islands
        for slot, tensor in enumerate(node.inputs):
            if tensor.name in floats and node.op not in TYPE_BLIND_OPS:
                as_half = in_sea and (
                    bool(node.domain) or _allows(onnx.defs.get_schema(node.op, graph.opset).inputs, slot, half)
                )
                node.inputs[slot] = in_type(tensor, half if as_half else FLOAT)
        if node.op == "Cast":
            # It writes the type that its readers want, so that no second Cast follows it.
            result = node.outputs[0]
            in_sea &= result.name not in fixed_outputs and all(each.name not in islands for each in result.outputs)
        for slot, tensor in enumerate(node.outputs):
            if not in_sea or tensor.name not in floats:
                continue
            if node.op == "Cast":
                node.attrs["to"] = half
            elif node.op == "ConstantOfShape":
                fill = node.attrs["value"].values if "value" in node.attrs else [0]
                node.attrs["value"] = gs.Constant("value", np.asarray(fill).astype(dtype))
            if tensor.name in fixed_outputs:
                inner = twins[tensor.name, half] = gs.Variable(f"{tensor.name}/half", dtype, tensor.shape)
                node.outputs[slot] = inner
                add_node(graph, "Cast", f"{tensor.name}/float", [inner], [tensor], to=FLOAT)
            else:
                tensor.dtype = dtype
