"""What the tracing exporter would record as a constant, though it depends on the values of the stage's inputs.

Under that exporter a size is a tensor too, so the trace is read backwards to tell the two apart.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stagecast.model.trees import tree_leaves

# These take a tensor's values out of the trace.
TO_PYTHON = {
    *(getattr(torch.Tensor, f"__{name}__") for name in ("bool", "int", "float", "index", "array", "contains")),
    *(getattr(torch.Tensor, name) for name in ("item", "tolist", "numpy", "is_nonzero", "equal", "allclose")),
    *(torch.is_nonzero, torch.equal, torch.allclose, torch.tensor),
}
# These read only the shape of their first input.
FROM_SHAPE = {"size", "numel", "zeros_like", "ones_like", "full_like", "empty_like"}
FROM_SHAPE |= {"new_zeros", "new_ones", "new_full", "new_empty"}
# These read only the shape or the type of their second input.
FROM_FIRST_INPUT = {"type_as", "expand_as", "view_as", "reshape_as"}
# The shape of what these give depends on their input's values.
SIZED_BY_VALUES = {"nonzero", "nonzero_numpy", "argwhere", "masked_select", "_unique2", "unique_dim", "bincount"}


class TracedValues:
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self._inputs = {_traced(tensor).unique() for tensor in inputs}

    def would_bake_in(self, function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        if function is torch.Tensor.__len__:
            return self._depends_on_input_values(_traced(args[0]), only_shape=True)
        if function is torch.Tensor.new_tensor:
            args = args[1:]
        elif function is torch.as_tensor:
            args = [each for each in args if not isinstance(each, torch.Tensor)]
        elif function not in TO_PYTHON:
            return False
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        return any(self._depends_on_input_values(_traced(tensor), only_shape=False) for tensor in tensors)

    def _depends_on_input_values(self, start: torch.Value, only_shape: bool) -> bool:
        """With `only_shape`, whether the shape of `start` does."""
        frontier = [(start, only_shape)]
        seen = set()
        while frontier:
            value, only_shape = frontier.pop()
            if (value.unique(), only_shape) in seen:
                continue
            seen.add((value.unique(), only_shape))
            if value.unique() in self._inputs and not only_shape:
                return True
            frontier += _sources(value.node(), only_shape)
        return False


def _sources(node: torch.Node, only_shape: bool) -> list[tuple[torch.Value, bool]]:
    """A node's inputs, each with whether only its shape matters to the result."""
    kind = node.kind().removeprefix("aten::")
    inputs = list(node.inputs())
    if kind in FROM_SHAPE:
        return [(inputs[0], True), *((value, only_shape) for value in inputs[1:])]
    if kind in FROM_FIRST_INPUT:
        return [(inputs[0], only_shape), (inputs[1], True)]
    if kind in SIZED_BY_VALUES:
        only_shape = False
    if kind == "index":
        masks = [index for index in inputs[1].node().inputs() if _is_mask(index)]
        return [*((value, only_shape) for value in inputs), *((mask, False) for mask in masks)]
    return [(value, only_shape) for value in inputs]


def _is_mask(value: Any) -> bool:
    return isinstance(value.type(), torch.TensorType) and value.type().scalarType() == "Bool"


def _traced(tensor: torch.Tensor) -> torch.Value:
    """The tensor's value in the trace that is being recorded. torch has no public way to get it."""
    return torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]
