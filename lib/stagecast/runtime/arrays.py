"""What code needs to serve torch's tensors and NumPy's arrays alike, since a vehicle has no torch.

The two libraries agree on most names, and torch takes NumPy's `axis` and `keepdims`.
"""

import sys
from typing import Any

import numpy as np

Array = Any  # a tensor or an array


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # without it there can be no tensor
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def library_of(*values: object) -> Any:
    """torch if any of them is a tensor, and otherwise numpy."""
    return sys.modules["torch"] if any(map(is_tensor, values)) else np


def to_numpy(value: Any, dtype: Any = None) -> np.ndarray:
    """A copy on the host."""
    if is_tensor(value):
        value = value.detach().cpu()
        if value.is_floating_point():
            value = value.double()  # NumPy has no bfloat16
        value = value.numpy()
    return np.array(value, dtype)


def kind_of(dtype: Any) -> str:
    """bool, integer, float or complex."""
    name = str(dtype)
    return next((kind for kind in ("bool", "float", "complex") if kind in name), "integer")
