"""ONNX files of any size: protobuf stops at 2 GiB, so large weights go in a file beside the graph."""

import math
from pathlib import Path

import onnx

EMBEDDED_BYTES = 3 << 29


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """Write `path`, and `path`.data where the weights need it, in which case `model` loses them."""
    weight_bytes = sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in model.graph.initializer
    )
    onnx.save(model, path, save_as_external_data=weight_bytes > EMBEDDED_BYTES, location=f"{path.name}.data")
