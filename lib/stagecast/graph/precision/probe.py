"""The range probe: a graph run on the CPU with every half-precision tensor rounded to its type.

ONNX Runtime's CPU provider computes fp16 graphs in fp32 and so hides overflow. Here each half tensor
is held as fp32 but passes through its own type once, as it would in an engine that fused nothing.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import (
    add_node,
    element_type,
    import_graph,
    is_output,
    replace_reads,
    replace_write,
)
from stagecast.graph.passes.sessions import ExactSession

FLOAT = onnx.TensorProto.FLOAT
HALF_TYPES = {"fp16": onnx.TensorProto.FLOAT16, "bf16": onnx.TensorProto.BFLOAT16}


@dataclass(frozen=True)
class Reading:
    outputs: dict[str, np.ndarray]
    peaks: dict[str, float]  # each float tensor's largest magnitude, in execution order


class RangeProbe:
    """Without `peaks` a reading has none, and costs less. `also` names inner tensors to give among the outputs."""

    def __init__(self, model: onnx.ModelProto, peaks: bool = True, also: Collection[str] = ()) -> None:
        graph = import_graph(model)
        tensors = graph.tensors()
        graph.outputs += [tensors[name] for name in also if not is_output(graph, tensors[name])]
        self._outputs = [tensor.name for tensor in graph.outputs]
        computed = [output for node in graph.nodes for output in node.outputs]
        float_types = (FLOAT, *HALF_TYPES.values())
        floats = [tensor for tensor in (*graph.inputs, *computed) if element_type(tensor) in float_types]
        self._watched = [tensor.name for tensor in floats] if peaks else []
        _widen_constants(graph)
        for tensor in floats:
            rounded = _round_to_own_type(graph, tensor)
            if peaks:
                graph.outputs += [_reduce(graph, op, rounded) for op in ("ReduceMin", "ReduceMax")]
        self._session = ExactSession(graph)

    def run(self, feeds: Mapping[str, np.ndarray]) -> Reading:
        results = self._session.run(feeds)
        outputs = results[: len(self._outputs)]
        extremes = results[len(self._outputs) :]  # each watched tensor's minimum, then its maximum
        # An empty tensor's minimum is +inf and its maximum -inf, which gives a peak of 0.
        peaks = [float(np.max([-low, high, 0])) for low, high in zip(extremes[::2], extremes[1::2], strict=True)]
        return Reading(dict(zip(self._outputs, outputs, strict=True)), dict(zip(self._watched, peaks, strict=True)))


def _widen_constants(graph: gs.Graph) -> None:
    for node in graph.nodes:
        for key in ("to", "dtype"):
            if node.attrs.get(key) in HALF_TYPES.values():
                node.attrs[key] = FLOAT
        for key, value in node.attrs.items():
            if _is_half_constant(value):
                node.attrs[key] = gs.Constant(value.name, value.values.astype(np.float32))
    # A Cast makes the wide copy of a weight only while its layer runs.
    for tensor in filter(_is_half_constant, graph.tensors().values()):
        wide = gs.Variable(f"{tensor.name}/wide", np.float32, tensor.shape)
        replace_reads(tensor, wide)
        add_node(graph, "Cast", f"{tensor.name}/widen", [tensor], [wide], to=FLOAT)


def _is_half_constant(value: object) -> bool:
    return isinstance(value, gs.Constant) and element_type(value) in HALF_TYPES.values()


def _round_to_own_type(graph: gs.Graph, tensor: gs.Variable) -> gs.Variable:
    """Make the tensor fp32, with a Cast to its own type and back. Returns the tensor that holds the rounded values."""
    own_type = element_type(tensor)
    tensor.dtype = np.dtype(np.float32)
    if own_type == FLOAT:
        return tensor
    other = gs.Variable(f"{tensor.name}/probed")
    if tensor.inputs:
        replace_write(tensor, other)
        exact, rounded = other, tensor
    else:
        replace_reads(tensor, other)
        exact, rounded = tensor, other
    narrow = add_node(graph, "Cast", f"{tensor.name}/narrow", [exact], to=own_type)
    return add_node(graph, "Cast", f"{tensor.name}/widen", [narrow], [rounded], to=FLOAT)


def _reduce(graph: gs.Graph, op: str, tensor: gs.Variable) -> gs.Variable:
    result = gs.Variable(f"{tensor.name}/{op}:0", np.float32, [])
    graph.nodes.append(gs.Node(op, f"{tensor.name}/{op}", {"keepdims": 0}, [tensor], [result]))
    return result
