"""The kind of ONNX Runtime session that passes measure with."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime

from stagecast.runtime.backends.onnx_options import session_options

if TYPE_CHECKING:
    import onnx


class ExactSession:
    """Runs every node as written, on the CPU. The optimizer would remove casts and move Q/DQ pairs."""

    def __init__(self, model: "onnx.ModelProto") -> None:
        from stagecast.graph.files import save_model

        options = session_options(optimize=False)
        options.enable_cpu_mem_arena = False
        self._folder = tempfile.TemporaryDirectory()
        self._input_names = [value.name for value in model.graph.input]
        save_model(model, path := Path(self._folder.name) / "graph.onnx")
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return list(self._session.run(None, {name: feeds[name] for name in self._input_names}))
