"""An input whose every use is a Cast to float32, with nodes between them that only move values. Exact to the bit.

TensorRT has no float64, so such an input becomes a float32 one: runners round it, which is what the Cast did.
It takes uint8 only straight into a Cast, so such an input is cast first.
"""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, element_type, is_output, replace_reads

MOVING_OPS = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Slice", "Split", "Gather"}


def narrow_inputs(graph: gs.Graph) -> int:
    narrowed = 0
    for source in graph.inputs:
        if element_type(source) == onnx.TensorProto.DOUBLE and (tensors := _until_cast(graph, source)):
            for tensor in tensors:
                tensor.dtype = np.dtype(np.float32)
            narrowed += 1
    return narrowed


def cast_bytes_first(graph: gs.Graph) -> int:
    moved = 0
    for source in graph.inputs:
        is_moved = element_type(source) == onnx.TensorProto.UINT8 and any(node.op != "Cast" for node in source.outputs)
        if is_moved and (tensors := _until_cast(graph, source)):
            for tensor in tensors[1:]:
                tensor.dtype = np.dtype(np.float32)
            replace_reads(source, floats := gs.Variable(f"{source.name}/floats", np.dtype(np.float32), source.shape))
            add_node(graph, "Cast", f"{source.name}/Cast", [source], [floats], to=onnx.TensorProto.FLOAT)
            moved += 1
    return moved


def _until_cast(graph: gs.Graph, source: gs.Tensor) -> list[gs.Tensor]:
    """The tensors that hold the source's values, or none if anything needs all their digits."""
    tensors = [source]
    for tensor in tensors:
        if is_output(graph, tensor):
            return []
        for node in tensor.outputs:
            rounds = node.op == "Cast" and node.attrs["to"] == onnx.TensorProto.FLOAT
            if node.op in MOVING_OPS:
                tensors.extend(node.outputs)
            elif not rounds and node.op not in ("Shape", "Size"):
                return []
    return tensors
