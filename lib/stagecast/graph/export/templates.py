"""A traced graph without its weights, so that other weights for the same module need no second trace.

torch.export sees parameters and buffers only as shapes. Whatever else the module holds can shape the
graph, and so is a part of a template's key.
"""

import hashlib
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import cloudpickle
import numpy as np
import onnx_ir as ir
import torch

STEP = "template"
FILE = "template.onnx"


class Cache(Protocol):
    """What the workflow's store offers."""

    def restore(self, step: str, key: Any, destination: Path) -> list[Path] | None: ...
    def produce(self, step: str, key: Any, destination: Path, write: Callable[[Path], bool]) -> list[Path]: ...


def traced_graph(
    module: torch.nn.Module, trace: Callable[[], ir.Model], folder: Path, store: Cache | None, key: Any
) -> ir.Model:
    """The module's graph with its present weights, from the store or else from `trace`.

    `key` covers the code and the trace's arguments. A new trace is also saved and read back, so that it gives the same
    bytes as a stored one.
    """
    weights = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    state = _fingerprint(module, weights) if store else None

    def write(destination: Path) -> bool:
        """Returns whether the template may be stored, to serve other weights."""
        model = trace()
        is_reusable = state is not None
        for name, value in model.graph.initializers.items():
            if name in weights:
                value.const_value = ir.tensor(np.zeros(0, np.float32))
            elif value.dtype and value.dtype.is_floating_point():
                is_reusable = False  # it may have been read from weights that the module does not own
        ir.save(model, destination / FILE, external_data=f"{FILE}.data")
        return is_reusable

    if store is None:
        write(folder)
    elif state is None or not store.restore(STEP, [key, state], folder):
        store.produce(STEP, [key, state], folder, write)
    model = ir.load(folder / FILE)
    for name in weights.keys() & model.graph.initializers.keys():
        tensor = ir.tensor(weights[name].detach().contiguous(), name=name)
        value = model.graph.initializers[name]
        value.const_value = tensor
        value.shape = ir.Shape(weights[name].shape)
        value.type = ir.TensorType(tensor.dtype)
    return model


def _fingerprint(module: torch.nn.Module, weights: dict[str, torch.Tensor]) -> str | None:
    """A hash of all that the module holds, but for its weights' values. None if some of it cannot be read."""
    names = {id(tensor): name for name, tensor in weights.items()}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            if isinstance(value, torch.Tensor):
                content = names.get(id(value)) or hashlib.sha256(value.detach().numpy().tobytes()).hexdigest()
                return f"{content} {value.dtype} {value.shape}"
            if isinstance(value, set) and all(isinstance(each, str) for each in value):
                return ascii(sorted(value))  # a set's order changes from one process to the next
            return None

    stream = io.BytesIO()
    try:
        Pickler(stream).dump(dict(module.named_children()))
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError):
        return None
    return hashlib.sha256(stream.getvalue()).hexdigest()
