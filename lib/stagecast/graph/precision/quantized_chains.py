"""The nodes that TensorRT fuses around Q/DQ pairs. A Cast among them loses the fusion, so a chain has one type.

A chain holds a pair, the layer that reads it with that layer's other pairs and its bias, and the
path from that layer to the next pair.
"""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import values_of

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
PAIR_OPS = {QUANTIZE, DEQUANTIZE}
LAYOUT_OPS = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
# TensorRT moves a QuantizeLinear back across these, into the kernel of the layer before them.
COMMUTING_OPS = LAYOUT_OPS | {"Relu", "LeakyRelu", "Clip", "Add", "Concat", "Split", "Slice", "Gather"}
COMMUTING_OPS |= {"MaxPool", "AveragePool", "GlobalAveragePool"}


def quantized_chains(graph: gs.Graph) -> list[list[gs.Node]]:
    parents: dict[str, str] = {}  # a union-find forest over the nodes' names

    def root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            name = parents[name]
        return name

    def join(first: gs.Node, second: gs.Node) -> None:
        parents[root(first.name)] = root(second.name)

    # Each pair joins the layers that read it.
    for node in graph.nodes:
        if node.op == DEQUANTIZE:
            for other in (*node.inputs[0].inputs, *_readers(node)):
                join(node, other)

    # Forwards from those layers: the nodes across which a later QuantizeLinear can be moved back.
    reached = set(parents)
    for node in graph.nodes:
        if node.op in COMMUTING_OPS and any(each.name in reached for each in _writers(node)):
            reached.add(node.name)

    # Backwards from each QuantizeLinear, over those nodes only.
    frontier = [node for node in graph.nodes if node.op == QUANTIZE]
    seen = set()
    while frontier:
        node = frontier.pop()
        for writer in _writers(node):
            if writer.name not in reached:
                continue
            join(node, writer)
            if writer.op in COMMUTING_OPS and writer.name not in seen:
                seen.add(writer.name)
                frontier.append(writer)

    chains: dict[str, list[gs.Node]] = {}
    for node in graph.nodes:
        if node.name in parents:
            chains.setdefault(root(node.name), []).append(node)
    return list(chains.values())


def need_for_fp32(chain: list[gs.Node], half: int) -> str | None:
    """Why the chain cannot have the half type, if it cannot."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(half)
    for node in chain:
        if node.op not in PAIR_OPS:
            continue
        scale = values_of(node.inputs[1])
        with np.errstate(over="ignore"):
            if scale is None or (scale.astype(dtype).astype(scale.dtype) != scale).any():
                return "quantized: half precision would round a scale of this chain"
        # In fp16, INT8 gives NaN in TensorRT 10, and TensorRT-RTX 1.5 rounds FP8's sums before it scales them.
        if node.op == DEQUANTIZE and any(each.op in ("Gemm", "MatMul") for each in _readers(node)):
            return "quantized: TensorRT overflows in an 8-bit product whose type is half"
    return None


def _writers(node: gs.Node) -> list[gs.Node]:
    data = node.inputs if node.op in ("Add", "Concat") else node.inputs[:1]
    return [writer for tensor in data for writer in tensor.inputs]


def _readers(node: gs.Node) -> Iterator[gs.Node]:
    """The nodes that read this one's values, also through changes of layout. A MatMul comes with its bias's Add."""
    for reader in node.outputs[0].outputs:
        if reader.op not in ("Shape", "Size"):
            yield reader
        if reader.op in LAYOUT_OPS:
            yield from _readers(reader)
        elif reader.op == "MatMul":
            for each in reader.outputs[0].outputs:
                if each.op == "Add" and any(isinstance(tensor, gs.Constant) for tensor in each.inputs):
                    yield each
