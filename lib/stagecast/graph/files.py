"""ONNX files of any size: protobuf stops at 2 GiB, so large weights go in a file beside the graph."""

import math
from pathlib import Path
from typing import Any

import onnx

from stagecast.errors import ExportError

EMBEDDED_BYTES = 3 << 29  # 1.5 GiB, which leaves room for the nodes
_LENGTH_DELIMITED = 2  # protobuf's wire type of a nested message


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """Write the graph to `path`. Large weights go to `path`.data, and `model` then no longer holds them."""
    weight_bytes = sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in model.graph.initializer
    )
    if weight_bytes > EMBEDDED_BYTES:
        onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    else:
        _write_piecewise(model, path)


def _write_piecewise(model: onnx.ModelProto, path: Path) -> None:
    """Write one weight at a time. `onnx.save` writes the same message, but in up to three times the memory."""
    graph = _without(model.graph, "initializer")
    sizes = [tensor.ByteSize() for tensor in model.graph.initializer]
    headers = [_header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, size) for size in sizes]
    graph_bytes = len(graph) + sum(sizes) + sum(map(len, headers))
    with path.open("wb") as stream:
        stream.write(_without(model, "graph"))
        stream.write(_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph_bytes))
        stream.write(graph)
        for header, tensor in zip(headers, model.graph.initializer, strict=True):
            stream.write(header)
            stream.write(tensor.SerializeToString())


def _without(message: Any, name: str) -> bytes:
    """The serialized message, less the field of that name."""
    fields = {field.name: value for field, value in message.ListFields() if field.name != name}
    return type(message)(**fields).SerializeToString()


def _header(field: int, length: int) -> bytes:
    """What protobuf puts before a nested message: the field's tag, then the length, seven bits to a byte."""
    encoded = [field << 3 | _LENGTH_DELIMITED]
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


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
