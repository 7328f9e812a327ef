"""A float64 input whose every use is a Cast to float32 becomes a float32 input. Exact to the bit.

Runners round an input to the graph's type, which is what the Cast did. Nodes that only move values may lie between
the two. TensorRT has no float64, so only such a graph can have an engine with the same types.
"""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import element_type, is_output

MOVING_OPS = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Slice", "Split", "Gather"}


def narrow_inputs(graph: gs.Graph) -> int:
    narrowed = 0
    for source in graph.inputs:
        if element_type(source) == onnx.TensorProto.DOUBLE and (tensors := _until_cast(graph, source)):
            for tensor in tensors:
                tensor.dtype = np.dtype(np.float32)
            narrowed += 1
    return narrowed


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
