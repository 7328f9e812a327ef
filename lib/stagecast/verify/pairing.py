"""Pairing each tensor of a reference's results with the same tensor of the results under test."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stagecast.errors import DeclarationError
from stagecast.runtime.arrays import Array, is_array, kind_of, library_of

Pair = tuple[Array, Array]


def paired_tensors(reference: Mapping[str, Any], test: Mapping[str, Any]) -> Iterator[tuple[str, Pair | str]]:
    """Each tensor of both sides, named `name`, `name[0]` and so on; or else why they cannot be paired."""
    for name in {**reference, **test}:
        if name in reference and name in test:
            yield from _paired(reference[name], test[name], name)
        else:
            yield name, "missing" if name in reference else "not in the reference"


def require_comparable(results: Mapping[str, Any]) -> None:
    """Raises DeclarationError if they hold anything that `paired_tensors` cannot pair."""
    list(paired_tensors(results, results))


def _paired(reference: Any, test: Any, name: str) -> Iterator[tuple[str, Pair | str]]:
    expected = _form(reference, name)
    found = _form(test, name)
    if expected != found:
        yield name, f"{found}, but the reference has {expected}"
    elif isinstance(reference, Mapping | list | tuple):
        keys = reference.keys() if isinstance(reference, Mapping) else range(len(reference))
        for key in keys:
            yield from _paired(reference[key], test[key], f"{name}[{key}]")
    elif _is_numeric(reference):
        yield name, _checked(*_in_one_library(reference, test), name)
    elif reference is not None:
        yield name, (np.array(True), np.array(True))  # the same text


def _form(value: Any, name: str) -> str:
    """A description that is equal for two values exactly when they can be paired. Text must be the same."""
    if value is None or isinstance(value, str):
        return repr(value)
    if isinstance(value, Mapping):
        return f"the entries {', '.join(sorted(map(str, value)))}"
    if isinstance(value, list | tuple):
        return f"{len(value)} items"
    if _is_numeric(value):
        return "one tensor"
    kind = type(value)
    advice = "Return tensors, numbers and text, in lists and dicts."
    if kind.__module__ == "transformers.cache_utils":
        advice = "Build the model with use_cache=False, so that it does not return it."
    raise DeclarationError(f"'{name}' is a {kind.__name__}, which cannot be compared. {advice}")


def _is_numeric(value: Any) -> bool:
    return is_array(value) or isinstance(value, np.generic | int | float)


def _in_one_library(reference: Any, test: Any) -> Pair:
    xp = library_of(reference, test)
    if xp is np:
        return np.asarray(reference), np.asarray(test)
    reference = xp.as_tensor(reference).detach()
    return reference, xp.as_tensor(test).detach().to(reference.device)


def _checked(reference: Array, test: Array, name: str) -> Pair | str:
    if kind_of(reference.dtype) == "complex":
        raise DeclarationError(f"'{name}' is complex, which cannot be compared. Use torch.view_as_real.")
    if reference.shape != test.shape:
        return f"shape {list(test.shape)}, but the reference has {list(reference.shape)}"
    if kind_of(reference.dtype) != kind_of(test.dtype):
        return f"type {test.dtype}, but the reference has {reference.dtype}"
    return reference, test
