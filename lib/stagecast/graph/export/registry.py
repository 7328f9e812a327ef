"""The exporter's table of translations, built once a process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest import mock

from torch.onnx._internal.exporter._registration import ONNXRegistry

_cached = cache(ONNXRegistry.from_torchlib)


@contextmanager
def one_registry() -> Iterator[None]:
    """torch reads the source of all its translations for each graph, which is half the time of a small one.

    It has no public way to keep the table. Translations that an export adds stay in it, so each must add the same.
    """
    with mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(_cached)):
        yield
