"""The two torch modes through which a survey sees which tensors are read, and how much is computed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode  # torch documents it under this name, and has no other
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

from stagecast.model.trees import tree_leaves


class FunctionWatch(TorchFunctionMode):
    """Passes the arguments of each torch function to `on_use`. Reading a tensor's shape counts as a use."""

    def __init__(self, on_use: Callable[[list[Any]], None]) -> None:
        super().__init__()
        self.operators = 0  # the calls so far that gave a tensor
        self.arithmetic = 0  # floating-point operations so far, which an OperatorWatch adds up
        self._on_use = on_use
        self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the survey's own look at a tensor, which is not a use by the model."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note(args, kwargs)
        if isinstance(result, torch.Tensor) and not self._is_paused:
            self.operators += 1
        return result

    def note(self, args: Any, kwargs: Any) -> None:
        if not self._is_paused:
            self._on_use(tree_leaves((args, kwargs)))


class OperatorWatch(TorchDispatchMode):
    """Counts the arithmetic, and notes the operators inside TorchScript, which a FunctionWatch does not see."""

    def __init__(self, watch: FunctionWatch) -> None:
        super().__init__()
        self._watch = watch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, which takes longer than surveying a small model."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._watch.note(args, kwargs)
        result = func(*args, **kwargs)
        operator = getattr(func, "overloadpacket", None)
        if operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self._watch.arithmetic += _attention_arithmetic(*args[:3])
        elif operator in flop_registry:
            self._watch.arithmetic += flop_registry[operator](*args, **kwargs, out_val=result)
        return result


def _attention_arithmetic(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    """torch's table has attention only for a GPU. Heads that share a key are each counted in full."""
    batch_and_heads = query.shape[:2]
    return sdpa_flop_count(query.shape, batch_and_heads + key.shape[2:], batch_and_heads + value.shape[2:])
