"""The kind of ONNX Runtime session that passes measure with."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from stagecast.graph.files import save_model
from stagecast.runtime.backends.onnx_options import session_options


class ExactSession:
    """Runs every node as written, on the CPU. The optimizer would remove casts and move Q/DQ pairs."""

    def __init__(self, model: onnx.ModelProto) -> None:
        options = session_options(optimize=False)
        options.enable_cpu_mem_arena = False
        self._folder = tempfile.TemporaryDirectory()
        self._input_types = {value.name: _numpy_type(value) for value in model.graph.input}
        save_model(model, path := Path(self._folder.name) / "graph.onnx")
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        typed = {name: feeds[name].astype(dtype, copy=False) for name, dtype in self._input_types.items()}
        return list(self._session.run(None, typed))


def _numpy_type(value: onnx.ValueInfoProto) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
