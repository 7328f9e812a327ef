"""A matrix product on coordinates, written as Mul and ReduceSum. Exact up to rounding.

Products over at most four terms rotate, project and measure points, and those that give at most four columns average
them. TensorRT-RTX may hand a product to the tensor cores, which keep ten bits of its operands whatever the builder
was told: at 100 m that is 6 cm. Learned layers stay as they are.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, remove_node

MOST_COORDINATES = 4
Axes = list[str]


class _Equation(NamedTuple):
    left: Axes
    right: Axes
    result: Axes

    @property
    def summed(self) -> Axes:
        return [axis for axis in dict.fromkeys(self.left + self.right) if axis not in self.result]


def expand_short_products(graph: gs.Graph) -> int:
    products = short_products(graph)
    for node, equation in products:
        _expand(graph, node, equation)
    return len(products)


def short_products(graph: gs.Graph) -> list[tuple[gs.Node, _Equation]]:
    products = [(node, equation) for node in graph.nodes if (equation := _equation(node))]
    return [(node, equation) for node, equation in products if _is_on_coordinates(node, equation)]


def _equation(node: gs.Node) -> _Equation | None:
    """The node as an Einsum of two operands, if it is one."""
    if node.op not in ("MatMul", "Gemm", "Einsum") or len(node.inputs) < 2:
        return None
    left, right = node.inputs[:2]
    if left.dtype != np.float32 or not left.shape or not right.shape:
        return None
    text = _einsum_text(node)
    if text is None or text.count(",") != 1 or "->" not in text:
        return None
    left_term, right_term, result_term = text.replace("->", ",").split(",")
    left_batch_rank = len(left.shape) - len(left_term.replace("...", ""))
    right_batch_rank = len(right.shape) - len(right_term.replace("...", ""))
    left_axes = _axes(left_term, left_batch_rank)
    right_axes = _axes(right_term, right_batch_rank)
    takes_diagonal = any(len(set(axes)) < len(axes) for axes in (left_axes, right_axes))
    if takes_diagonal:
        return None
    return _Equation(left_axes, right_axes, _axes(result_term, max(left_batch_rank, right_batch_rank)))


def _einsum_text(node: gs.Node) -> str | None:
    """None for a Gemm that scales its operands."""
    if node.op == "Gemm":
        if node.attrs.get("alpha", 1) != 1 or node.attrs.get("beta", 1) != 1:
            return None
        left = "km" if node.attrs.get("transA") else "mk"
        right = "nk" if node.attrs.get("transB") else "kn"
        return f"{left},{right}->mn"
    if node.op == "MatMul":
        rows = "m" if len(node.inputs[0].shape) > 1 else ""
        columns = "n" if len(node.inputs[1].shape) > 1 else ""
        return f"...{rows}k,...k{columns}->...{rows}{columns}"
    return node.attrs["equation"].replace(" ", "")


def _axes(term: str, batch_rank: int) -> Axes:
    """Batch axes are numbered from the right, as they are broadcast."""
    before, dots, after = term.partition("...")
    batch = [str(number) for number in range(batch_rank, 0, -1)] if dots else []
    return [*before, *batch, *after]


def _is_on_coordinates(node: gs.Node, equation: _Equation) -> bool:
    left, right = node.inputs[:2]
    if any(isinstance(each, gs.Constant) and max(each.shape[-2:]) > MOST_COORDINATES for each in (left, right)):
        return False
    sizes = dict(zip(equation.left + equation.right, [*left.shape, *right.shape], strict=True))
    static = {axis: size if isinstance(size, int) else math.inf for axis, size in sizes.items()}
    if not equation.summed:
        return False
    terms = math.prod(static[axis] for axis in equation.summed)
    columns = math.prod(static[axis] for axis in equation.right if axis not in equation.left)
    return terms <= MOST_COORDINATES or 1 < columns <= MOST_COORDINATES


def _expand(graph: gs.Graph, node: gs.Node, equation: _Equation) -> None:
    left, right, *bias = node.inputs
    result = node.outputs[0]
    remove_node(node)
    order = equation.result + equation.summed

    def lined_up(tensor: gs.Tensor, axes: Axes) -> gs.Tensor:
        permutation = [axes.index(axis) for axis in order if axis in axes]
        if permutation != sorted(permutation):
            tensor = add_node(graph, "Transpose", f"{node.name}/order", [tensor], perm=permutation)
        lacking = [place for place, axis in enumerate(order) if axis not in axes]
        return add_node(graph, "Unsqueeze", f"{node.name}/axes", [tensor, lacking]) if lacking else tensor

    operands = [lined_up(left, equation.left), lined_up(right, equation.right)]
    terms = add_node(graph, "Mul", f"{node.name}/terms", operands)
    summed = list(range(len(equation.result), len(order)))
    if bias:
        total = add_node(graph, "ReduceSum", f"{node.name}/sum", [terms, summed], keepdims=0)
        add_node(graph, "Add", f"{node.name}/bias", [total, *bias], [result])
    else:
        add_node(graph, "ReduceSum", f"{node.name}/sum", [terms, summed], [result], keepdims=0)
