"""Hashes of what a model is and of what it computes."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from stagecast.model.stages import GraphStage
from stagecast.model.trees import tree_leaves


def _describe(value: Any) -> bytes:
    """Bytes that change when the value does. Of an unknown object only the type counts: its repr holds an address."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
        # Not `reshape`: a tensor of one element counts as contiguous with any stride, which `view` then refuses.
        flat = dense.contiguous().as_strided([dense.numel()], [1])
        content = flat.view(torch.uint8).numpy()  # as bytes, since NumPy has no bfloat16
        return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(content.data).hexdigest()}".encode()
    if hasattr(value, "tobytes"):  # NumPy's
        return hashlib.sha256(value.tobytes()).digest()
    is_plain = isinstance(value, bool | int | float | str | slice | torch.dtype)
    return (repr(value) if is_plain else type(value).__name__).encode()


def values_hash(values: Any) -> str:
    """Of tensors and numbers, in any nesting."""
    names = sorted(values) if isinstance(values, Mapping) else []
    leaves = tree_leaves([values[name] for name in names] if names else values)
    return hashlib.sha256(b" ".join(map(_describe, [*names, *leaves]))).hexdigest()


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def weights_hash(graph: GraphStage, graphs: Sequence[GraphStage], model: torch.nn.Module) -> str:
    """The graph's own tensors, and those of no graph, which its module may have reached by a closure."""
    owned = {id(tensor) for each in graphs for tensor in tensors_of(each.module).values()}
    unowned = {f"model {name}": tensor for name, tensor in tensors_of(model).items() if id(tensor) not in owned}
    return values_hash(tensors_of(graph.module) | unowned)


class Program(TorchFunctionMode):
    """While it is active, it hashes each operator that runs, with its arguments.

    Only the shape counts of the tensors in `given`, which are the inputs and weights, and of those computed from
    them. So other weights give the same hash. Any other tensor is a constant of the program, and its values count.
    """

    def __init__(self, given: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._hash = hashlib.sha256()
        self._known = WeakTensorKeyDictionary(dict.fromkeys(given, True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._hash.update(getattr(func, "__name__", "").encode())
        for argument in tree_leaves((args, kwargs)):
            is_known = isinstance(argument, torch.Tensor) and argument in self._known
            self._hash.update(repr(argument.shape).encode() if is_known else _describe(argument))
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self._known[leaf] = True
        return result

    def digest(self) -> str:
        return self._hash.hexdigest()
