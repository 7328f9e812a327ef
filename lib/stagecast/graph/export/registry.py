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
    """torch reads the source of all its translations for each graph, which is half the time of a small one.

    It has no public way to keep the table. Translations that an export adds stay in it, so each must add the same.
    """
    with mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(build_registry)):
        yield
