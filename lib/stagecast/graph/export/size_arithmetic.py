"""Arithmetic on dynamic sizes, which reaches the exporter without passing through a function of torch."""

import operator
from collections.abc import Callable
from typing import Any

from onnxscript import INT64, opset18


def floor_divide(self: INT64, other: INT64) -> INT64:
    """The exporter's own rounds towards zero, which spoils the usual ceiling, `-(-rows // 4)`."""
    return opset18.Div(opset18.Sub(self, opset18.Mod(self, other)), other)


SIZE_TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {operator.floordiv: floor_divide}
