"""Inputs of types that TensorRT lacks, where the graph only moves their values and then casts them to float32.

Both passes are exact to the bit.
"""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, element_type, is_output, replace_reads

MOVING_OPS = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Slice", "Split", "Gather"}


def narrow_inputs(graph: gs.Graph) -> int:
    """TensorRT has no float64, so such an input becomes float32. The runner then rounds it, as the Cast did."""
    narrowed = 0
    for source in graph.inputs:
        if element_type(source) == onnx.TensorProto.DOUBLE and (tensors := _until_cast(graph, source)):
            for tensor in tensors:
                tensor.dtype = np.dtype(np.float32)
            narrowed += 1
    return narrowed


def cast_bytes_first(graph: gs.Graph) -> int:
    """TensorRT takes uint8 only straight into a Cast, so the values are cast before they are moved."""
    moved = 0
    for source in graph.inputs:
        is_moved = element_type(source) == onnx.TensorProto.UINT8 and any(node.op != "Cast" for node in source.outputs)
        if is_moved and (tensors := _until_cast(graph, source)):
            for tensor in tensors[1:]:
                tensor.dtype = np.dtype(np.float32)
            floats = gs.Variable(f"{source.name}/floats", np.dtype(np.float32), source.shape)
            replace_reads(source, floats)
            add_node(graph, "Cast", f"{source.name}/Cast", [source], [floats], to=onnx.TensorProto.FLOAT)
            moved += 1
    return moved


def _until_cast(graph: gs.Graph, source: gs.Tensor) -> list[gs.Tensor]:
    """The source and each tensor that it is moved into. Empty if anything but a Cast to float32 reads their values."""
    tensors = [source]
    for tensor in tensors:  # the list grows as it is read
        if is_output(graph, tensor):
            return []
        for node in tensor.outputs:
            rounds = node.op == "Cast" and node.attrs["to"] == onnx.TensorProto.FLOAT
            if node.op in MOVING_OPS:
                tensors.extend(node.outputs)
            elif not rounds and node.op not in ("Shape", "Size"):
                return []
    return tensors
