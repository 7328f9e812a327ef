"""The exporter's table of translations, built once a process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest import mock

from torch.onnx._internal.exporter._registration import ONNXRegistry

_from_torchlib = ONNXRegistry.from_torchlib


@cache
def build_registry(*, opset_version: int) -> ONNXRegistry:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists each operator of an absent torchvision
    return _from_torchlib(opset_version=opset_version)


@contextmanager
def one_registry() -> Iterator[None]:
    """Have the exporter reuse one table, for which it has no public way.

    Otherwise it reads the source of all its translations for each graph, which is half the time of a small export.
    Translations that one export adds stay in the table, so every export must add the same ones.
    """
    with mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(build_registry)):
        yield
