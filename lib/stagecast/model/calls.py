"""Stepping in where a model calls its modules, while its own `forward` runs.

A module is given a subclass of its own class. So it keeps its attributes, its type tests and every reference to it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch

# One call's arguments: by position under numbers, then by keyword.
Arguments = dict[int | str, Any]
# It gets the module, its arguments, and a function that makes the call as it was meant.
Handler = Callable[[torch.nn.Module, Arguments, Callable[[], Any]], Any]

_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


def intercept(modules: Iterable[torch.nn.Module]) -> None:
    """Outside `handled_by` these modules behave as before."""
    for module in modules:
        kind: Any = type(module)
        if not hasattr(kind, "is_intercepted") and not isinstance(module, torch.jit.ScriptModule):
            module.__class__ = _intercepted(kind)


@contextmanager
def intercepting(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    classes = {module: type(module) for module in modules}
    intercept(classes)
    try:
        yield
    finally:
        for module, kind in classes.items():
            if type(module) is not kind:
                module.__class__ = kind


@contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def split_arguments(arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return args, {key: value for key, value in arguments.items() if isinstance(key, str)}


def hand_back(result: Any, arguments: Arguments, fills: str | None) -> Any:
    """Many detectors' modules write their results into the dict that they are given, and return that."""
    if fills is None:
        return result
    filled = next(value for key, value in arguments.items() if str(key) == fills)
    filled.clear()
    filled.update(result)
    return filled


@cache
def _intercepted(kind: Any) -> type[torch.nn.Module]:
    def call(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        as_meant = partial(kind.__call__, self, *args, **kwargs)
        if (handler := _handler.get()) is None:
            return as_meant()
        return handler(self, {**dict(enumerate(args)), **dict(sorted(kwargs.items()))}, as_meant)

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind,), {"__call__": call, "is_intercepted": True, **names})
