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
# An attribute sets the type of what these give, and `retype` does not rewrite it.
_GENERATING_OPS = {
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
    if node.domain or node.op in _GENERATING_OPS:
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
    fp32_outputs = {tensor.name for tensor in graph.outputs} - set(half_borders)
    converted: dict[tuple[str, int], gs.Tensor] = {}  # by name and type, so that all readers share one Cast

    def in_type(tensor: gs.Tensor, wanted: int) -> gs.Tensor:
        if element_type(tensor) == wanted:
            return tensor
        key = (tensor.name, wanted)
        if key not in converted:
            name = f"{tensor.name}/{onnx.TensorProto.DataType.Name(wanted).lower()}"
            if (values := values_of(tensor)) is not None:
                converted[key] = gs.Constant(name, values.astype(dtype))
            else:
                result = gs.Variable(f"{name}:0", onnx.helper.tensor_dtype_to_np_dtype(wanted), tensor.shape)
                converted[key] = add_node(graph, "Cast", name, [tensor], [result], to=wanted)
        return converted[key]

    def has_only_half_readers(tensor: gs.Tensor) -> bool:
        return all(reader.name not in islands for reader in tensor.outputs)

    def takes_half(node: gs.Node, slot: int) -> bool:
        # A custom operator has no schema. It is outside the islands only if its stage says that it takes half.
        return bool(node.domain) or _allows(onnx.defs.get_schema(node.op, graph.opset).inputs, slot, half)

    for tensor in graph.inputs:
        if tensor.name in half_borders and tensor.name in floats and has_only_half_readers(tensor):
            tensor.dtype = dtype

    for node in list(graph.nodes):
        is_half = node.name not in islands
        for slot, tensor in enumerate(node.inputs):
            if tensor.name in floats and node.op not in TYPE_BLIND_OPS:
                wanted = half if is_half and takes_half(node, slot) else FLOAT
                node.inputs[slot] = in_type(tensor, wanted)
        if node.op == "Cast":
            # It writes the type that its readers want, so that no second Cast follows it.
            result = node.outputs[0]
            is_half = is_half and result.name not in fp32_outputs and has_only_half_readers(result)
        for slot, tensor in enumerate(node.outputs):
            if not is_half or tensor.name not in floats:
                continue
            if node.op == "Cast":
                node.attrs["to"] = half
            elif node.op == "ConstantOfShape":
                fill = node.attrs["value"].values if "value" in node.attrs else [0]
                node.attrs["value"] = gs.Constant("value", np.asarray(fill).astype(dtype))
            if tensor.name in fp32_outputs:
                inner = gs.Variable(f"{tensor.name}/half", dtype, tensor.shape)
                converted[tensor.name, half] = inner
                node.outputs[slot] = inner
                add_node(graph, "Cast", f"{tensor.name}/float", [inner], [tensor], to=FLOAT)
            else:
                tensor.dtype = dtype
