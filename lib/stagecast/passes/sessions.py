"""ONNX Runtime sessions: the options of all, and the kind that passes measure with."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime

if TYPE_CHECKING:
    import onnx


def session_options(optimize: bool = True) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors come back as exceptions
    # Snakemake gives a job its share of the cores through this variable, which ONNX Runtime ignores.
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0").split(",")[0] or 0)
    # Spinning threads would starve the PyTorch glue between two graphs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


class ExactSession:
    """Runs every node as written, on the CPU. The optimizer would remove casts and move Q/DQ pairs."""

    def __init__(self, model: "onnx.ModelProto") -> None:
        from stagecast.passes.files import save_model

        options = session_options(optimize=False)
        options.enable_cpu_mem_arena = False
        self._folder = tempfile.TemporaryDirectory()
        self._input_names = [value.name for value in model.graph.input]
        save_model(model, path := Path(self._folder.name) / "graph.onnx")
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return list(self._session.run(None, {name: feeds[name] for name in self._input_names}))
