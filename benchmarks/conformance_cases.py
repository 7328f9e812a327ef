"""An entry of PyTorch's operator database as a module, with inputs at the edges, and what counts as the same result."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

RELATIVE, OF_LARGEST, OF_INPUTS, OF_ROUNDING = 1e-4, 1e-5, 1e-6, 8
LARGEST_INPUT = 20_000
# PyTorch leaves these results open: the values of new memory, and which of several equal values is kept.
UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
ANY_OF_EQUALS = {"topk", "sort", "argsort"}
NEED_SORTED_INPUTS = {"bucketize", "searchsorted"}


def _mixed(x: torch.Tensor) -> torch.Tensor:
    values = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, -2.5, 2.0, 1e-8, -1e-8])
    return values[torch.randint(len(values), x.shape)]


EDGES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "as given": lambda x: x,
    "zeros": torch.zeros_like,
    "negative zeros": lambda x: -torch.zeros_like(x),
    "ties": lambda x: (x / 2).round() / 2,
    "negatives": lambda x: -x.abs(),
    "tiny": lambda x: x * 1e-8,
    "mixed": _mixed,
    "mixed again": _mixed,
}


@dataclass
class Call:
    """One of the database's samples. Its tensors are the graph's inputs, and its other arguments are constants."""

    operator: Any
    leaves: list[Any]
    nesting: pytree.TreeSpec

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf.detach().clone().contiguous() for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        copies = (tensor.clone() for tensor in tensors)  # some operators write into their arguments
        leaves = [next(copies) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        arguments, options = pytree.tree_unflatten(leaves, self.nesting)
        results = self.operator.op(*arguments, **options)
        return [torch.as_tensor(leaf) if _is_number(leaf) else leaf for leaf in pytree.tree_leaves(results)]

    def __str__(self) -> str:
        shown = [f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return str(pytree.tree_unflatten(shown, self.nesting)).replace("torch.", "")

    def edges(self) -> Iterator[tuple[str, list[torch.Tensor], list[torch.Tensor]]]:
        """Each kind of input that PyTorch accepts, with its results."""
        torch.manual_seed(0)
        for name, edge in EDGES.items():
            inputs = [self._at_edge(tensor, edge) for tensor in self.tensors]
            try:
                yield name, inputs, self(inputs)
            except (RuntimeError, ValueError, IndexError, AssertionError):
                continue

    def _at_edge(self, tensor: torch.Tensor, edge: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        # Whether a maximum passes a NaN on is left to the backend, so only the operators about NaN are given one.
        if "nan" not in self.operator.name:
            tensor = tensor.where(~tensor.isnan(), 1)
        if self.operator.name in NEED_SORTED_INPUTS:
            return edge(tensor).sort().values
        return edge(tensor)

    def _may_break_ties(self, inputs: list[torch.Tensor]) -> bool:
        if self.operator.name not in ANY_OF_EQUALS:
            return False
        _, options = pytree.tree_unflatten(self.leaves, self.nesting)
        return not options.get("stable") and inputs[0].unique().numel() < inputs[0].numel()

    def difference(self, inputs: list[torch.Tensor], expected: list[torch.Tensor], actual: list[Any]) -> str | None:
        for wanted, found, rounding in zip(expected, actual, self._rounding(inputs, expected), strict=True):
            wanted = wanted.numpy()
            if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                return f"{found.dtype}{list(found.shape)} for {wanted.dtype}{list(wanted.shape)}"
            if self.operator.name in UNINITIALIZED or (wanted.dtype.kind == "i" and self._may_break_ties(inputs)):
                continue
            if wanted.dtype.kind == "f":
                scale = min(max((_largest(each.numpy()) for each in inputs if each.is_floating_point()), default=1), 1)
                allowed = OF_LARGEST * _largest(wanted) + OF_INPUTS * scale + OF_ROUNDING * rounding
                is_same = np.isclose(found, wanted, rtol=RELATIVE, atol=allowed, equal_nan=True)
            else:
                is_same = found == wanted
            if not is_same.all():
                return f"{found[~is_same][0]:.7g} for {wanted[~is_same][0]:.7g}"
        return None

    def _rounding(self, inputs: list[torch.Tensor], expected: list[torch.Tensor]) -> list[float]:
        """How far PyTorch's own float32 results are from its float64 ones."""
        try:
            exact = self([each.double() if each.dtype == torch.float32 else each for each in inputs])
            return [_largest((a.double() - b.double()).numpy()) for a, b in zip(exact, expected, strict=True)]
        except (RuntimeError, ValueError):
            return [0.0] * len(expected)


class Calls(torch.nn.Module):
    """Several samples in one graph, since an export costs much the same whatever it holds."""

    def __init__(self, calls: Sequence[Call]) -> None:
        super().__init__()
        self.counts = [len(call.tensors) for call in calls]
        self.call = lambda index, tensors: calls[index](tensors)  # a function is not copied with the module

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(inputs)
        results = []
        for index, count in enumerate(self.counts):
            results += self.call(index, [next(remaining) for _ in range(count)])
        return results


def calls_of(operator: Any, most: int) -> list[Call]:
    """Seeded samples, with as many different constant arguments among them as there is room for."""
    torch.manual_seed(0)
    by_arguments: dict[str, list[Call]] = {}
    for sample in operator.sample_inputs("cpu", torch.float32):
        call = Call(operator, *pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs)))
        if _fits_a_graph(call):
            arguments = [leaf.ndim if isinstance(leaf, torch.Tensor) else leaf for leaf in call.leaves]
            by_arguments.setdefault(str(arguments), []).append(call)
    ranked = [(rank, call) for calls in by_arguments.values() for rank, call in enumerate(calls)]
    random.Random(0).shuffle(ranked)
    ranked.sort(key=lambda pair: pair[0])
    return [call for _, call in ranked[:most]]


def _fits_a_graph(call: Call) -> bool:
    """A stage takes and gives dense real tensors. Empty ones are left out: runners pad those."""
    tensors = [leaf for leaf in call.leaves if isinstance(leaf, torch.Tensor)]
    if not all(_is_plain(tensor) and tensor.numel() <= LARGEST_INPUT for tensor in tensors):
        return False
    try:
        results = call(call.tensors)
    except (RuntimeError, AssertionError):  # some entries need a GPU
        return False
    return bool(results) and all(map(_is_plain, results))


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return value.numel() > 0 and not value.is_complex() and value.dtype != torch.bfloat16


def _is_number(value: Any) -> bool:
    return isinstance(value, bool | int | float)


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))
