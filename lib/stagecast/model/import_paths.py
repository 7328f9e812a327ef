"""Calling a `module:attribute` target with the project folder on the path."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from stagecast.errors import ConfigError, choices
from stagecast.hashing import file_hash


def resolve(target: str, project: Path) -> Any:
    folder = str(project.resolve())
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)
    module_name, attribute = target.split(":")
    _refuse_namesake(module_name.partition(".")[0], folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ConfigError(f"target '{target}': {error}. Put the module in {folder}, or install its package.") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        public = [name for name, value in vars(module).items() if callable(value) and name[0] != "_"]
        raise ConfigError(
            f"target '{target}': {module.__file__} has no '{attribute}'. {choices(attribute, public)}"
        ) from None


def _refuse_namesake(name: str, folder: str) -> None:
    """Python keeps one module of a name, so another project's code would run with this one's weights."""
    loaded = getattr(sys.modules.get(name), "__file__", None)
    if not loaded:
        return
    own = PathFinder.find_spec(name, [folder])
    if own and own.origin and file_hash(Path(own.origin)) != file_hash(Path(loaded)):
        raise ConfigError(
            f"{own.origin} cannot be imported, since this process has imported {loaded} under the same name. "
            "Rename one, or use a process for each."
        )


def call(target: str, args: Mapping[str, Any], project: Path) -> Any:
    function = resolve(target, project)
    if not callable(function):
        raise ConfigError(f"target '{target}' is a {type(function).__name__}. Name a function or a class.")
    signature = inspect.signature(function)
    try:
        signature.bind(**args)
    except TypeError as error:
        unknown = [name for name in args if name not in signature.parameters]
        problem = str(error)
        if unknown:
            problem = f"unknown key args.{unknown[0]}. {choices(unknown[0], signature.parameters)}"
        raise ConfigError(f"target '{target}': {problem}") from None
    return function(**args)
