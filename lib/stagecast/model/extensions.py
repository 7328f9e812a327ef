"""What the packages for a sensor add to the core. Each declares it in a module `extension`, which imports no torch."""

import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from pydantic import BaseModel

from stagecast.errors import ConfigError
from stagecast.provenance import PACKAGE

IMAGES = "images"


@dataclass(frozen=True)
class Extension:
    """The names that one package adds to config. The package's `extension.py` holds it as `EXTENSION`."""

    readers: Mapping[str, str]  # a value of `data.format`, to the import path of its reader
    reader_options: type[BaseModel]  # keys beside `format`, which the reader gets as arguments
    libraries: Mapping[str, str]  # a format, to the module that stagecast's extra of the same name installs
    tasks: Mapping[str, str]  # a value of `task`, to its import path
    adapters: Mapping[str, str]  # a library, to the import path of a function that readies a model built with it


@cache
def extensions() -> list[Extension]:
    packages = sorted(path.parent.name for path in PACKAGE.glob("*/extension.py"))
    return [importlib.import_module(f"stagecast.{package}.extension").EXTENSION for package in packages]


def readers() -> dict[str, str]:
    added = {name: path for extension in extensions() for name, path in extension.readers.items()}
    return added | {IMAGES: "stagecast.model.image_folder:ImageFrames"}


def adapters() -> list[str]:
    """The import paths of the adapters whose library has been imported."""
    return [path for each in extensions() for library, path in each.adapters.items() if library in sys.modules]


def libraries() -> dict[str, str]:
    return {name: module for extension in extensions() for name, module in extension.libraries.items()}


def require_library(kind: str) -> None:
    if kind in libraries() and not find_spec(libraries()[kind]):
        raise ConfigError(
            f"format: {kind} needs {libraries()[kind]}, which is not installed. "
            f"In stagecast's clone, run: pip install '.[{kind}]'"
        )


def tasks() -> dict[str, str]:
    """In the order in which they are asked whether they recognize a model's predictions."""
    added = {name: path for extension in extensions() for name, path in extension.tasks.items()}
    return added | {
        "detection2d": "stagecast.verify.tasks.detection2d:Detection2D",
        "image_segmentation": "stagecast.verify.tasks.image_segmentation:ImageSegmentation",
        "classification": "stagecast.verify.tasks.classification:Classification",
        "tensors": "stagecast.verify.task:Task",
    }
