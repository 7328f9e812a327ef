"""Which layers are quantized, and which other tensors need a Q/DQ pair for TensorRT to fuse them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import element_type, producer, values_of
from stagecast.graph.passes.names import matching, modules_of
from stagecast.graph.precision.retype import FLOAT

# A layer on fewer raw features stays out: tensor cores take 16 values at a time, and the features' units differ.
FEWEST_INPUTS = 16
# So few features are taken for raw ones, such as coordinates, even after another layer.
ALWAYS_RAW_INPUTS = 4
POOLING_OPS = ("MaxPool", "AveragePool", "GlobalAveragePool")
ACTIVATION_OPS = ("Relu", "LeakyRelu", "Clip")

Slot = tuple[gs.Node, int]


@dataclass(frozen=True)
class Layer:
    """A convolution or a product with a constant weight. Attention's own products have none."""

    node: gs.Node

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def source(self) -> str:
        return str(self.node.inputs[0].name)

    @property
    def weight(self) -> np.ndarray:
        return np.asarray(self.node.inputs[1].values)

    @property
    def is_linear(self) -> bool:
        return self.node.op in ("Gemm", "MatMul")

    @property
    def output_axis(self) -> int:
        """The axis of the weight that holds the output channels."""
        return 0 if self.node.op == "Conv" or self.node.attrs.get("transB") else 1

    def multiplications(self, input_size: float) -> float:
        channels = self.weight.shape[1 - self.output_axis]
        if self.node.op == "Conv":
            channels *= self.node.attrs.get("group", 1) * math.prod(self.node.attrs.get("strides", ()))
        return input_size / channels * self.weight.size


def find_layers(graph: gs.Graph) -> list[Layer]:
    def is_layer(node: gs.Node) -> bool:
        if node.op not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or node.domain or node.attrs.get("transA"):
            return False
        source = node.inputs[0]
        weight = values_of(node.inputs[1])
        is_matrix = weight is not None and (weight.ndim == 2 or node.op.startswith("Conv"))
        return is_matrix and element_type(source) == FLOAT and isinstance(source, gs.Variable)

    return [Layer(node) for node in graph.nodes if is_layer(node)]


def exclusions(
    graph: gs.Graph, patterns: Mapping[str, Sequence[str]], trained: Collection[str] | None = None
) -> dict[str, str]:
    """Why a layer stays out, by its name. `patterns` are by config key; `trained` are the modules that QAT held."""
    layers = find_layers(graph)
    reasons: dict[str, str] = {}
    for key, listed in patterns.items():
        nodes = graph.nodes if key == "keep_fp32" else [layer.node for layer in layers]
        for pattern in listed:
            for node in matching(nodes, pattern, key):
                reasons[node.name] = f"config: {key} has '{pattern}'"
    learned: set[str] = set()  # the tensors that have been through a layer
    names = {layer.name for layer in layers}
    for node in graph.nodes:
        if node.name in names or any(tensor.name in learned for tensor in node.inputs):
            learned.update(tensor.name for tensor in node.outputs)
    for layer in layers:
        inputs = layer.weight.size // layer.weight.shape[layer.output_axis]
        if inputs < FEWEST_INPUTS and (layer.source not in learned or inputs <= ALWAYS_RAW_INPUTS):
            reasons.setdefault(layer.name, f"it reads only {inputs} raw features")
        if trained is not None and not set(modules_of(layer.name)) <= set(trained):
            reasons.setdefault(layer.name, "QAT did not train it quantized")
    return {name: reason for name, reason in reasons.items() if name in names}


def fusion_inputs(graph: gs.Graph, layers: Sequence[Layer]) -> Iterator[Slot]:
    """Inputs that get a pair although no layer reads them, so that 8-bit values need not widen in between."""
    names = {layer.name for layer in layers}
    sources = {layer.source for layer in layers}

    def feeds_a_layer(tensor: gs.Tensor) -> bool:
        passing = (*ACTIVATION_OPS, *POOLING_OPS, "Concat", "Flatten", "Reshape")
        return tensor.name in sources or any(
            feeds_a_layer(node.outputs[0]) for node in tensor.outputs if node.op in passing
        )

    def is_quantized_convolution(tensor: gs.Tensor) -> bool:
        node = producer(tensor, "Conv")
        return node is not None and node.name in names

    for node in graph.nodes:
        if not all(isinstance(each, gs.Variable) and element_type(each) == FLOAT for each in node.inputs):
            continue
        # The convolution's own branch gets no pair: the sum then becomes a part of its kernel.
        if node.op == "Add" and node.inputs[0].shape == node.inputs[1].shape and feeds_a_layer(node.outputs[0]):
            own = next((slot for slot in (0, 1) if is_quantized_convolution(node.inputs[slot])), None)
            if own is not None:
                yield node, 1 - own
        elif node.op in POOLING_OPS and feeds_a_layer(node.outputs[0]):
            yield node, 0


def tied_to(tensor: gs.Tensor) -> Iterator[gs.Tensor]:
    """The tensors that a Concat or a MaxPool copies into this one. If all share one scale, the copy stays in 8 bits."""
    if node := producer(tensor, "Concat", "MaxPool"):
        for source in node.inputs:
            yield source
            yield from tied_to(source)
