"""Intercepting the calls that a model's `forward` makes of its modules.

A module is not wrapped: its class is swapped for a subclass. So its attributes, `isinstance` tests on it and every
reference to it keep working.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch

# One call's arguments: by position under numbers, then by keyword.
Arguments = dict[int | str, Any]
# A handler gets the module, its arguments, and a function that makes the original call.
Handler = Callable[[torch.nn.Module, Arguments, Callable[[], Any]], Any]

_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


def intercept(modules: Iterable[torch.nn.Module]) -> None:
    """Send these modules' calls to the handler that `handled_by` sets. Without one they behave as before."""
    for module in modules:
        kind: Any = type(module)
        if not hasattr(kind, "is_intercepted") and not isinstance(module, torch.jit.ScriptModule):
            module.__class__ = _intercepted(kind)


@contextmanager
def intercepting(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """As `intercept`, but the modules get their own classes back at the end."""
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
    """The result, as the module would have returned it.

    Many detectors' modules write their results into a dict that they are given, and return that dict. `fills` names
    such an argument, which is then updated in place.
    """
    if fills is None:
        return result
    filled = next(value for key, value in arguments.items() if str(key) == fills)
    filled.clear()
    filled.update(result)
    return filled


@cache
def _intercepted(kind: Any) -> type[torch.nn.Module]:
    def call(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        original_call = partial(kind.__call__, self, *args, **kwargs)
        handler = _handler.get()
        if handler is None:
            return original_call()
        arguments: Arguments = dict(enumerate(args))
        arguments.update(sorted(kwargs.items()))
        return handler(self, arguments, original_call)

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    metaclass = type(kind)
    return metaclass(kind.__name__, (kind,), {"__call__": call, "is_intercepted": True, **names})
