"""The two torch modes through which a survey sees which tensors are read, and how much is computed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry, sdpa_flop_count


class FunctionWatch(TorchFunctionMode):
    """It also sees a look at a tensor's shape."""

    def __init__(self, note: Callable[[list[Any]], None]) -> None:
        super().__init__()
        self.count, self.arithmetic = 0, 0
        self._note, self._is_paused = note, False

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note(args, kwargs)
        self.count += isinstance(result, torch.Tensor) and not self._is_paused
        return result

    def note(self, args: Any, kwargs: Any) -> None:
        if not self._is_paused:
            self._note(tree_leaves((args, kwargs)))


class OperatorWatch(TorchDispatchMode):
    """It counts the arithmetic, and sees the operators of a TorchScript function, which pass no TorchFunctionMode."""

    def __init__(self, watch: FunctionWatch) -> None:
        super().__init__()
        self._watch = watch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, which takes longer than surveying a small model."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._watch.note(args, kwargs)
        result = func(*args, **(kwargs or {}))
        operator = getattr(func, "overloadpacket", None)
        if operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self._watch.arithmetic += _attention_arithmetic(*(tensor.shape for tensor in args[:3]))
        elif operator in flop_registry:
            self._watch.arithmetic += flop_registry[operator](*args, **(kwargs or {}), out_val=result)
        return result


def _attention_arithmetic(query: Any, key: Any, value: Any) -> int:
    """torch counts attention on a GPU only. The arguments are shapes."""
    return sdpa_flop_count(query, (*query[:2], *key[2:]), (*query[:2], *value[2:]))
