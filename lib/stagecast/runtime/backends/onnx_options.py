"""The options of every ONNX Runtime session."""

import os

import onnxruntime


def session_options(optimize: bool = True) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors come back as exceptions
    # Snakemake gives a job its share of the cores through this variable, which ONNX Runtime ignores.
    threads = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]  # OpenMP allows a list, one for each nesting level
    options.intra_op_num_threads = int(threads or 0)
    # Spinning threads would starve the PyTorch glue between two graphs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options
