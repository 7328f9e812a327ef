"""Lets a model with spconv's layers run on the CPU, as the reference, whichever build of spconv is installed."""

from typing import Any

from torch import nn


def use_native_algorithm(model: nn.Module) -> None:
    """spconv's CUDA builds default to an algorithm that takes only CUDA tensors. `Native` computes the same."""
    for layer in model.modules():
        algorithms: Any = type(getattr(layer, "algo", None))  # spconv's enum, found without importing spconv
        if algorithms.__module__.startswith("spconv."):
            layer.algo = algorithms.Native
