"""Lists, tuples, dicts and dataclasses of tensors, taken apart and put together again.

A *nest* is what is left of such a value without its tensors: its containers, numbers and text, as JSON.
"""

import dataclasses
import importlib
import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, reduce
from typing import Any

import torch

Nest = Any
Leaves = list[tuple[str, torch.Tensor]]  # each with its path, such as `images.0`
TENSOR = "tensor"


class NotData(TypeError):
    """A value that no nest can hold."""

    def __init__(self, value: object, path: str) -> None:
        super().__init__(f"{repr(path) if path else 'the value'} is of type {type(value).__name__}")


def flatten(value: Any) -> tuple[Nest, Leaves]:
    """The value's nest, and its tensors in order. Raises NotData for anything that `rebuild` could not make again."""
    leaves: Leaves = []

    def nest_of(item: Any, path: str) -> Nest:
        if isinstance(item, torch.Tensor):
            leaves.append((path, item))
            return TENSOR
        if item is None or type(item) in (bool, int, float, str):
            return {"value": json.dumps(item)}  # as text, so that 1 differs from True and NaN equals NaN
        entries = _entries(item)
        if entries is None or not _is_importable(type(item)):
            raise NotData(item, path)
        items = [nest_of(each, _below(path, key)) for key, each in entries.items()]
        keys = None if isinstance(item, list | tuple) else list(entries)
        return {"type": _name_of(type(item)), "keys": keys, "items": items}

    return nest_of(value, ""), leaves


def rebuild(nest: Nest, tensors: Iterable[Any]) -> Any:
    remaining = iter(tensors)

    def value_of(part: Nest) -> Any:
        if part == TENSOR:
            return next(remaining)
        if "value" in part:
            return json.loads(part["value"])
        return _filled(_type_named(part["type"]), part["keys"], [value_of(each) for each in part["items"]])

    return value_of(nest)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A copy of the containers with `function` applied to each tensor. Other objects stay as they are."""
    if isinstance(value, torch.Tensor):
        return function(value)
    entries = _entries(value)
    if entries is None:
        return value
    items = [map_tensors(function, item) for item in entries.values()]
    keys = None if isinstance(value, list | tuple) else list(entries)
    return _filled(type(value), keys, items)


def plain(value: Any) -> Any:
    """The value with its named tuples and dataclasses as dicts, so that it needs none of the model's own classes."""
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(plain(item) for item in value)
    entries = value if isinstance(value, Mapping) else _entries(value)
    return value if entries is None else {key: plain(item) for key, item in entries.items()}


def describe_difference(expected: Nest, found: Nest) -> str:
    """The first place at which two nests differ."""
    before = dict(_parts(expected, ""))
    now = dict(_parts(found, ""))
    path = next((path for path in {**now, **before} if before.get(path) != now.get(path)), None)
    if path is None:
        return "its entries come in another order"
    return f"'{path}' is {now.get(path, 'absent')}, not {before.get(path, 'absent')}"


def holds_numbers(nest: Nest) -> bool:
    return any(text.lstrip("-")[:1].isdigit() for _, text in _parts(nest, ""))


def _parts(nest: Nest, path: str) -> Iterator[tuple[str, str]]:
    """Each part's path, and a few words that describe it."""
    if nest == TENSOR:
        yield path, "a tensor"
    elif "value" in nest:
        yield path, repr(json.loads(nest["value"]))
    else:
        yield path, f"a {nest['type'].rpartition(':')[2]}"
        keys = nest["keys"] or range(len(nest["items"]))
        for key, item in zip(keys, nest["items"], strict=True):
            yield from _parts(item, _below(path, key))


def _below(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _entries(value: Any) -> Mapping[Any, Any] | None:
    """A container's entries by key or position. None for any other value, which could not be rebuilt from them."""
    if type(value) in (list, tuple, torch.Size) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return dict(enumerate(value))
    if type(value) in (dict, OrderedDict):
        return value if all(type(key) in (str, int) for key in value) else None
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    if isinstance(value, Mapping):  # as transformers' outputs are
        return value
    fields = dataclasses.fields(value)
    if not all(field.init for field in fields):
        return None
    return {field.name: getattr(value, field.name) for field in fields}


def _filled(kind: Any, keys: list[Any] | None, items: list[Any]) -> Any:
    if keys is None:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    entries = dict(zip(keys, items, strict=True))
    return kind(entries) if kind in (dict, OrderedDict) else kind(**entries)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


@cache
def _type_named(name: str) -> Any:
    """Nests are read from files, and the type that they name is called. So only containers are allowed."""
    module, _, path = name.partition(":")
    kind = reduce(getattr, path.split("."), importlib.import_module(module))
    is_container = isinstance(kind, type) and (issubclass(kind, list | tuple | dict) or dataclasses.is_dataclass(kind))
    if not is_container:
        raise AttributeError(f"{name} is no list, tuple, dict or dataclass")
    return kind


def _is_importable(kind: type) -> bool:
    try:
        return _type_named(_name_of(kind)) is kind
    except (ImportError, AttributeError):
        return False
