"""What the packages for a sensor add to the core. Each declares it in a module `extension`, which imports no torch."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from pydantic import BaseModel

from stagecast.provenance import PACKAGE


@dataclass(frozen=True)
class Extension:
    readers: Mapping[str, str]  # a value of `data.format`, to the import path of its reader
    reader_options: type[BaseModel]  # keys beside `format`, which the reader gets as arguments
    tasks: Mapping[str, str]  # a value of `task`, to its import path


@cache
def extensions() -> list[Extension]:
    packages = sorted(path.parent.name for path in PACKAGE.glob("*/extension.py"))
    return [importlib.import_module(f"stagecast.{package}.extension").EXTENSION for package in packages]


def readers() -> dict[str, str]:
    return {name: path for extension in extensions() for name, path in extension.readers.items()}


def tasks() -> dict[str, str]:
    """In the order in which they are asked whether they recognize a model's predictions."""
    added = {name: path for extension in extensions() for name, path in extension.tasks.items()}
    return added | {
        "detection2d": "stagecast.verify.tasks.detection2d:Detection2D",
        "image_segmentation": "stagecast.verify.tasks.image_segmentation:ImageSegmentation",
        "classification": "stagecast.verify.tasks.classification:Classification",
        "tensors": "stagecast.verify.task:Task",
    }
