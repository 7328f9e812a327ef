"""Reshaping, cutting and scaling of constants, done once here. Exact to the bit.

The exporter folds only small constants, and a layer whose weight is computed is neither folded nor quantized.
"""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import is_output, remove_node

FOLDED_OPS = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Mul"}


def fold_weights(graph: gs.Graph) -> int:
    folded = 0
    for node in graph.nodes:
        if node.op not in FOLDED_OPS or node.domain or any(is_output(graph, each) for each in node.outputs):
            continue
        if all(isinstance(tensor, gs.Constant) for tensor in node.inputs):
            from onnx.reference import ReferenceEvaluator  # slow to import

            feeds = {f"in{slot}": tensor.values for slot, tensor in enumerate(node.inputs)}
            outputs = list(node.outputs)
            single = onnx.helper.make_node(node.op, list(feeds), [each.name for each in outputs], **node.attrs)
            results = ReferenceEvaluator(single, opsets={"": graph.opset}).run(None, feeds)
            remove_node(node)
            for tensor, values in zip(outputs, results, strict=True):
                tensor.to_constant(np.array(values, order="C"))
            folded += 1
    return folded
