"""ONNX files of any size: protobuf stops at 2 GiB, so large weights go in a file beside the graph."""

import math
from pathlib import Path

import onnx

from stagecast.errors import ExportError

EMBEDDED_BYTES = 3 << 29


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """Write `path`, and `path`.data where the weights need it, in which case `model` loses them."""
    weight_bytes = sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in model.graph.initializer
    )
    onnx.save(model, path, save_as_external_data=weight_bytes > EMBEDDED_BYTES, location=f"{path.name}.data")


def check_graph(path: Path) -> None:
    check_model(path, str(path))


def check_model(model: Path | onnx.ModelProto, label: str) -> None:
    """Refuse a graph that breaks ONNX's rules, or whose declared types and shapes contradict its nodes."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ExportError(
            f"{label} is not a valid ONNX graph: {str(error).strip()}\n"
            "If an onnx_transforms entry wrote that node, mend the entry. Otherwise move the operator to a TorchStage."
        ) from error
