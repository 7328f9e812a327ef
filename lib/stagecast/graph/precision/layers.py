"""Which nodes are learned layers. They are what half precision is for, so islands end at them."""

from collections.abc import Callable, Iterable

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import element_type, values_of
from stagecast.graph.precision.retype import FLOAT

LAYER_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Attention", "LSTM", "GRU", "RNN"}
PRODUCT_OPS = {"MatMul", "Gemm", "Einsum"}
# A rotation or a projection has at most this many rows and columns.
GEOMETRY_SIZE = 4


class Layers:
    """`node in layers` says whether a node is a learned layer. A product is one only if a factor is a weight."""

    def __init__(self, graph: gs.Graph) -> None:
        varying = {tensor.name for tensor in graph.inputs}  # the tensors that depend on the inputs' values
        self._names = set()
        for node in graph.nodes:
            if node.op not in ("Shape", "Size") and any(tensor.name in varying for tensor in node.inputs):
                varying.update(tensor.name for tensor in node.outputs)
            if node.op in PRODUCT_OPS:
                is_layer = any(each.name not in varying and _is_weight(each) for each in node.inputs[:2])
            else:
                is_layer = node.op in LAYER_OPS or bool(node.domain)
            if is_layer:
                self._names.add(node.name)

    def __contains__(self, node: gs.Node) -> bool:
        return node.name in self._names

    def upstream(self, tensors: Iterable[gs.Tensor], follows: Callable[[gs.Tensor], bool]) -> list[gs.Node]:
        """The nodes that compute these float tensors, back to a learned layer or a tensor that `follows` rejects."""
        found: dict[str, gs.Node] = {}
        frontier = list(tensors)
        while frontier:
            tensor = frontier.pop()
            if element_type(tensor) == FLOAT and follows(tensor):
                for node in tensor.inputs:
                    if node.name not in found and node not in self:
                        found[node.name] = node
                        frontier += node.inputs
        return list(found.values())


def _is_weight(matrix: gs.Tensor) -> bool:
    """A rotation or a projection is no weight. Nor is one number repeated, since a product with that is just a sum."""
    if matrix.shape and all(isinstance(size, int) and size <= GEOMETRY_SIZE for size in matrix.shape[-2:]):
        return False
    values = values_of(matrix)
    return values is None or not values.size or bool(values.min() != values.max())
