"""Reshaping, cutting and scaling of constants, done once here. Exact to the bit.

The exporter folds only small constants, and a layer whose weight is computed is neither folded nor quantized.
TensorRT has no float64, so whatever is computed from constants in that type is folded too, in that type.
"""

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import element_type, is_output, remove_node

FOLDED_OPS = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Mul"}


def fold_weights(graph: gs.Graph) -> int:
    folded = 0
    in_float64 = _leading_to_float64(graph)
    for node in graph.nodes:
        is_wanted = node.op in FOLDED_OPS or node.name in in_float64
        if not is_wanted or node.domain or any(is_output(graph, each) for each in node.outputs):
            continue
        if node.inputs and all(isinstance(tensor, gs.Constant) for tensor in node.inputs):
            from onnx.reference import ReferenceEvaluator  # slow to import

            feeds = {f"in{slot}": tensor.values for slot, tensor in enumerate(node.inputs)}
            outputs = list(node.outputs)
            attributes = {key: _as_attribute(value) for key, value in node.attrs.items()}
            single = onnx.helper.make_node(node.op, list(feeds), [each.name for each in outputs], **attributes)
            results = ReferenceEvaluator(single, opsets={"": graph.opset}).run(None, feeds)
            remove_node(node)
            for tensor, values in zip(outputs, results, strict=True):
                tensor.to_constant(np.array(values, order="C"))
            folded += 1
    return folded


def _leading_to_float64(graph: gs.Graph) -> set[str]:
    """The nodes that read or write float64, and all that they depend on."""
    names: set[str] = set()
    for node in reversed(graph.nodes):
        is_float64 = any(element_type(each) == onnx.TensorProto.DOUBLE for each in (*node.inputs, *node.outputs))
        if is_float64 or any(reader.name in names for each in node.outputs for reader in each.outputs):
            names.add(node.name)
    return names


def _as_attribute(value: Any) -> Any:
    return onnx.numpy_helper.from_array(value.values) if isinstance(value, gs.Constant) else value
