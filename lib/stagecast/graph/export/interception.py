"""During an export, each call of a torch function is refused, translated or passed on. It serves both exporters."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stagecast.graph.export.refusals import REFUSALS, Call
from stagecast.graph.export.traced_values import TracedValues
from stagecast.graph.export.translations import TRACING_TRANSLATIONS, TRANSLATIONS

NAMESPACES: dict[str, tuple[Any, ...]] = {
    "": (torch, torch.Tensor, functional, torch.ops.aten),
    "special.": (torch.special,),
    "linalg.": (torch.linalg,),
}
VOLUME_SAMPLING_OPSET = 20


class Interruption(BaseException):
    """Not an Exception: the model might catch one, and torch.onnx.export would try a second, slower tracer."""


class Refused(Interruption):
    """The call would export with other results. The message says why."""


class OpsetNeeded(Interruption):
    """The export must start again with a later opset."""

    def __init__(self, opset: int) -> None:
        self.opset = opset


class Interception(TorchFunctionMode):
    def __init__(self, inputs: tuple[torch.Tensor, ...], opset: int) -> None:
        super().__init__()
        self._opset = opset
        self._traced = TracedValues(inputs) if torch.jit.is_tracing() else None
        self._translations = TRANSLATIONS | TRACING_TRANSLATIONS if self._traced else TRANSLATIONS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._traced and self._traced.would_bake_in(func, args, kwargs):
            raise Refused(
                "it takes a tensor's values into Python, so the graph would hold this example's branch or number "
                "for every input. Keep the value a tensor and branch with torch.where"
            )
        name, in_place = _NAMES.get(func, ("", False))
        if name == "grid_sample" and args[0].ndim == 5 and self._opset < VOLUME_SAMPLING_OPSET:
            raise OpsetNeeded(VOLUME_SAMPLING_OPSET)
        for refusal in REFUSALS:
            if name in refusal.names and refusal.applies(Call(args, kwargs), tracing=bool(self._traced)):
                raise Refused(f"{name} {refusal.reason}")
        if name not in self._translations:
            return func(*args, **kwargs)
        options = dict(kwargs)
        destination = options.pop("out", None)
        if options.pop("inplace", in_place):
            destination = args[0]
        result = self._translations[name](*args, **options)
        if result is NotImplemented:
            return func(*args, **kwargs)
        return result if destination is None else destination.copy_(result)


def _names() -> dict[Callable[..., Any], tuple[str, bool]]:
    """Every spelling of the functions that the tables name, and whether it writes into its first argument."""
    refused = {name for refusal in REFUSALS for name in refusal.names}
    names = {"grid_sample", *TRANSLATIONS, *TRACING_TRANSLATIONS, *refused}
    found = {function: (name, False) for name in names for function in _spellings(name)}
    found |= {function: (name, True) for name in names for function in _spellings(f"{name}_")}
    return found | {torch.Tensor.data.__get__: ("data", False)}  # type: ignore[attr-defined]


def _spellings(name: str) -> Iterator[Callable[..., Any]]:
    """Such as torch.atan2, Tensor.atan2 and torch.ops.aten.atan2."""
    for prefix, namespaces in NAMESPACES.items():
        if not name.startswith(prefix):
            continue
        for namespace in namespaces:
            function = getattr(namespace, name.removeprefix(prefix), None)
            if callable(function):
                yield function


# Built on import: Dynamo traces the mode's methods, and cannot trace the building.
_NAMES = _names()
