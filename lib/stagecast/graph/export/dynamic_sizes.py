"""Corrections of dynamic sizes that the dynamo exporter gets wrong in its later passes, after `forward` has run."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from onnxscript import INT64, opset18


def floor_divide(self: INT64, other: INT64) -> INT64:
    """The exporter's own translation rounds towards zero, which spoils the usual ceiling, `-(-rows // 4)`."""
    return opset18.Div(opset18.Sub(self, opset18.Mod(self, other)), other)


SIZE_TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {operator.floordiv: floor_divide}


@contextmanager
def sequences_of_any_length(module: torch.nn.Module) -> Iterator[None]:
    """Keep the length of a GRU's or an LSTM's result dynamic.

    The exporter applies these private patches only in its first pass, and its second pass would fix the length.
    """
    if not any(isinstance(layer, torch.nn.GRU | torch.nn.LSTM) for layer in module.modules()):
        yield
        return
    from torch.export import _patches

    with _patches.register_gru_while_loop_decomposition(), _patches.register_lstm_while_loop_decomposition():
        yield
