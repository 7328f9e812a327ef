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
    if node.op == "Gemm":
        is_plain = node.attrs.get("alpha", 1) == node.attrs.get("beta", 1) == 1
        terms = ["km" if node.attrs.get("transA") else "mk", "nk" if node.attrs.get("transB") else "kn"]
        text = f"{','.join(terms)}->mn" if is_plain else ""
    elif node.op == "MatMul":
        rows, columns = "m" if len(left.shape) > 1 else "", "n" if len(right.shape) > 1 else ""
        text = f"...{rows}k,...k{columns}->...{rows}{columns}"
    else:
        text = node.attrs["equation"].replace(" ", "")
    if text.count(",") != 1 or "->" not in text:
        return None
    *operands, result = text.replace("->", ",").split(",")
    batch_ranks = [
        len(tensor.shape) - len(term.replace("...", "")) for tensor, term in zip((left, right), operands, strict=True)
    ]
    axes = [_axes(term, rank) for term, rank in zip(operands, batch_ranks, strict=True)]
    has_diagonal = any(len(set(each)) < len(each) for each in axes)
    return None if has_diagonal else _Equation(axes[0], axes[1], _axes(result, max(batch_ranks)))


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
    (left, right, *bias), result = node.inputs, node.outputs[0]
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
    total = add_node(graph, "ReduceSum", f"{node.name}/sum", [terms, summed], 1 if bias else [result], keepdims=0)
    if bias:
        add_node(graph, "Add", f"{node.name}/bias", [total, *bias], [result])
