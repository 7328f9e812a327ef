"""A model with spconv's layers is the reference on the CPU too, whichever build of spconv is installed."""

from typing import Any

from torch import nn


def use_native_algorithm(model: nn.Module) -> None:
    """The CUDA builds default to one that takes only CUDA tensors. The weights and the arithmetic are the same."""
    for layer in model.modules():
        algorithms: Any = type(getattr(layer, "algo", None))
        if algorithms.__module__.startswith("spconv."):
            layer.algo = algorithms.Native
