"""What every pass needs of onnx-graphsurgeon."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter
from onnx_graphsurgeon.logger import G_LOGGER

# Larger constants are weights, whose values say nothing about shapes.
SHAPE_CONSTANT_SIZE = 256
IR_VERSION = 10

# Graphsurgeon warns of each FP8 constant that NumPy cannot hold it, though with ml_dtypes it can.
G_LOGGER.severity = G_LOGGER.ERROR


def import_graph(model: onnx.ModelProto, weights: Mapping[str, np.ndarray] | None = None) -> gs.Graph:
    """The model as a graph whose constants are all initializers and whose tensors have types.

    `weights` are the values of initializers that the model holds only in name.
    """
    graph = gs.import_onnx(model)
    for name, tensor in graph.tensors().items():
        if weights and name in weights:
            tensor.values = weights[name]
    for node in graph.nodes:
        if node.op == "Constant" and node.outputs[0] not in graph.outputs:
            ((attribute, value),) = node.attrs.items()
            if attribute == "value":
                values = value.values
            else:  # value_float, value_ints and so on
                values = np.array(value, np.float32 if "float" in attribute else np.int64)
            node.outputs.pop().to_constant(values)
    return refresh(graph)


def export_graph(graph: gs.Graph) -> onnx.ModelProto:
    """Graphsurgeon's own export holds three copies of the weights at once, so they are added here, one by one."""
    weights = _weights_of(graph.cleanup().toposort())
    if any(map(has_subgraph, graph.nodes)):
        weights = {}  # a subgraph is given its own copy of each constant that it reads
    without_weights = _copy_of(graph) if weights else graph
    for name, tensor in without_weights.tensors().items():
        if name in weights:
            tensor.values = np.zeros(0, onnx.helper.tensor_dtype_to_np_dtype(element_type(tensor)))
    model: onnx.ModelProto = gs.export_onnx(without_weights)
    for initializer in model.graph.initializer:
        if initializer.name in weights:
            initializer.CopyFrom(OnnxExporter.export_tensor_proto(weights[initializer.name]))
    model.ir_version = IR_VERSION
    model.producer_name = "stagecast"
    model.producer_version = ""
    return model


def refresh(graph: gs.Graph) -> gs.Graph:
    """Drop what is unused, sort, and infer the types and shapes that are not yet known."""
    graph.cleanup().toposort()
    inferred_model = onnx.shape_inference.infer_shapes(skeleton_of(graph), data_prop=True)
    inferred = gs.import_onnx(inferred_model).tensors()
    for name, tensor in graph.tensors().items():
        if isinstance(tensor, gs.Variable) and name in inferred:
            if tensor.dtype is None:
                tensor.dtype, tensor.type = inferred[name].dtype, inferred[name].type
            if tensor.shape is None:
                tensor.shape = inferred[name].shape
    return graph


def skeleton_of(graph: gs.Graph) -> onnx.ModelProto:
    """The model with its weights as inputs, which is small whatever their size."""
    skeleton = _copy_of(graph)
    for name, tensor in _weights_of(skeleton).items():
        skeleton.inputs.append(gs.Variable(name, tensor.dtype, tensor.shape))
        replace_reads(tensor, skeleton.inputs[-1])
    return export_graph(skeleton)


def _copy_of(graph: gs.Graph) -> gs.Graph:
    """The copy shares the constants' values."""
    copy = graph.copy()
    originals = graph.tensors()
    for name, tensor in copy.tensors().items():
        if isinstance(tensor, gs.Variable):
            tensor.type = originals[name].type  # graphsurgeon forgets that it is a sequence
    return copy


def _weights_of(graph: gs.Graph) -> dict[str, gs.Constant]:
    inner = (tensor for tensor in graph.tensors().values() if not is_output(graph, tensor))
    constants = (tensor for tensor in inner if isinstance(tensor, gs.Constant))
    return {tensor.name: tensor for tensor in constants if math.prod(tensor.shape) > SHAPE_CONSTANT_SIZE}


def element_type(tensor: gs.Tensor) -> int:
    """The ONNX type of a tensor; graphsurgeon holds it as a NumPy type or as ONNX's number."""
    if tensor.dtype is None or isinstance(tensor.dtype, int):
        return tensor.dtype or onnx.TensorProto.UNDEFINED
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))


def values_of(tensor: gs.Tensor) -> np.ndarray | None:
    """A constant's values, or None for any other tensor."""
    if not isinstance(tensor, gs.Constant):
        return None
    # Reading `values` unpacks a weight from its model and keeps the array. The shallow copy takes that away with it.
    return tensor.copy().values


def is_scalar(tensor: gs.Tensor, value: float) -> bool:
    """Whether it is this constant scalar, which changes no shape by broadcasting."""
    values = values_of(tensor)
    return values is not None and values.ndim == 0 and values.item() == value


def nodes_of(graph: gs.Graph, *ops: str) -> list[gs.Node]:
    """A list of its own, so that a pass may add nodes while it goes through these."""
    return [node for node in graph.nodes if node.op in ops]


def producer(tensor: gs.Tensor, *ops: str) -> gs.Node | None:
    """The node that writes a tensor, if it is one of `ops`."""
    return next((node for node in tensor.inputs if node.op in ops), None)


def is_private(graph: gs.Graph, tensor: gs.Tensor) -> bool:
    """Whether exactly one node input sees the tensor, so that a rewrite may change its meaning."""
    return len(tensor.outputs) == 1 and not is_output(graph, tensor)


def is_output(graph: gs.Graph, tensor: gs.Tensor) -> bool:
    return any(tensor is output for output in graph.outputs)


def has_shape_of(tensor: gs.Tensor, other: gs.Tensor) -> bool:
    """Whether the two are known to have the same shape. Dynamic axes must have the same name."""
    if tensor.shape is None or not all(tensor.shape):
        return False
    return list(tensor.shape) == list(other.shape or ())


def constant_weights(node: gs.Node) -> tuple[np.ndarray, np.ndarray | None] | None:
    """The weight and bias of a Conv, ConvTranspose, Gemm or MatMul, if they are constants."""
    if not all(isinstance(tensor, gs.Constant) for tensor in node.inputs[1:]):
        return None
    weight = node.inputs[1].values
    bias = node.inputs[2].values if len(node.inputs) > 2 else None
    return weight, bias


def linear_weights(node: gs.Node) -> tuple[np.ndarray, np.ndarray | None] | None:
    """The weight [in, out] and the bias of a Gemm or MatMul, if it is a plain Linear layer."""
    weights = constant_weights(node)
    is_plain = not node.attrs.get("transA") and node.attrs.get("alpha", 1) == node.attrs.get("beta", 1) == 1
    if weights is None or weights[0].ndim != 2 or not is_plain:
        return None
    weight, bias = weights
    return (weight.T if node.attrs.get("transB") else weight), bias


def add_node(
    graph: gs.Graph,
    op: str,
    name: str,
    inputs: Sequence[Any],
    outputs: int | Sequence[gs.Tensor] = 1,
    **attributes: Any,
) -> Any:
    """Append a node and return its output, or a list of several.

    Arrays among `inputs` become constants, and lists int64 constants. Tensors given as `outputs` are
    taken from the nodes that wrote them.
    """
    name = _unused_name(graph, name)
    tensors = [
        item if isinstance(item, gs.Tensor) else gs.Constant(f"{name}:in{slot}", _as_array(item))
        for slot, item in enumerate(inputs)
    ]
    if isinstance(outputs, int):
        outputs = [gs.Variable(f"{name}:{slot}") for slot in range(outputs)]
    results = list(outputs)
    for tensor in results:
        tensor.inputs.clear()
    graph.nodes.append(gs.Node(op, name, attributes, tensors, results))
    return results[0] if len(results) == 1 else results


def remove_node(node: gs.Node) -> None:
    node.inputs.clear()
    node.outputs.clear()


def replace_reads(old: gs.Tensor, new: gs.Tensor) -> None:
    for node in list(old.outputs):
        node.inputs = [new if tensor is old else tensor for tensor in node.inputs]


def replace_write(old: gs.Tensor, new: gs.Tensor) -> None:
    writer = old.inputs[0]
    writer.outputs = [new if tensor is old else tensor for tensor in writer.outputs]


def has_subgraph(node: gs.Node) -> bool:
    return any(isinstance(value, gs.Graph) for value in node.attrs.values())


def _unused_name(graph: gs.Graph, wanted: str) -> str:
    taken = {node.name for node in graph.nodes}
    name = wanted
    number = 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


def _as_array(item: Any) -> np.ndarray:
    return np.array(item, np.int64) if isinstance(item, list) else np.asarray(item, order="C")
