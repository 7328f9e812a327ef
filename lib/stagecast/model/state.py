"""What a model keeps in its modules' attributes from one call to the next."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from stagecast.model.building import is_batchnorm

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_DEPTH = 3  # of the containers and objects that are looked into


class Snapshot:
    """A model's attributes and buffers as they are now."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._unchanging = [*model.modules(), *model.parameters()]
        # BatchNorm's statistics are weights, which planning fits for a seeded model.
        self._modules = [module for module in model.modules() if not is_batchnorm(module)]
        self._values = self._copied([_attributes(module) for module in self._modules])

    def restore(self) -> None:
        for module, values in zip(self._modules, self._copied(self._values), strict=True):
            for name in _attributes(module).keys() - values.keys():
                delattr(module, name)
            for name, value in values.items():
                setattr(module, name, value)

    def _copied(self, values: list[dict[str, Any]]) -> list[dict[str, Any]]:
        not_copied = {id(each): each for each in self._unchanging}
        return copy.deepcopy(values, memo=not_copied)


class StateFingerprint:
    """Enough of the attributes of a module and its submodules to tell whether any has changed, without copying them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._held: list[Any] = []  # tensors are told apart by their ids, which Python would reuse once they are freed
        self._by_attribute = {
            f"{path}.{name}" if path else name: list(self._fingerprint(value, _DEPTH))
            for path, each in module.named_modules()
            for name, value in _attributes(each).items()
        }

    def first_change(self, later: "StateFingerprint") -> str | None:
        """The path of the first attribute that differs, if any does."""
        names = {**self._by_attribute, **later._by_attribute}
        return next((name for name in names if self._by_attribute.get(name) != later._by_attribute.get(name)), None)

    def _fingerprint(self, value: Any, depth: int) -> Iterator[Any]:
        if value is None or isinstance(value, bool | int | float | str):
            yield repr(value)
        elif isinstance(value, torch.Tensor):
            self._held.append(value)
            yield id(value), version_of(value)
        elif depth and isinstance(value, list | tuple | deque | set | Mapping):
            yield len(value)
            items = value.values() if isinstance(value, Mapping) else value
            for item in items:
                yield from self._fingerprint(item, depth - 1)
        elif depth and hasattr(value, "__dict__") and not callable(value):
            yield from self._fingerprint(vars(value), depth - 1)


def version_of(tensor: torch.Tensor) -> int:
    """A counter that rises with each write to the tensor. torch has no public name for it."""
    return 0 if tensor.is_inference() else tensor._version


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own attributes and buffers, by name."""
    # `named_buffers` leaves out those that are None, which is how state often begins.
    buffers = dict(module._buffers.items())
    if isinstance(module, torch.jit.ScriptModule):  # its Python attributes are only TorchScript's machinery
        return buffers
    values = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
    # Weight normalization and pruning compute `weight` anew for each call, from `weight_v` or `weight_orig`.
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    derived = {name.removesuffix("_v").removesuffix("_orig") for name, _ in parameters}
    return {name: value for name, value in (values | buffers).items() if name not in derived}
