"""A real engine for a graph: a portable one where there is no GPU."""

import onnx

from stagecast.graph.engine_source import engine_source
from stagecast.graph.export.exporter import export_stage
from stagecast.graph.files import check_graph, save_model
from stagecast.graph.precision.convert import convert_precision
from stagecast.model.config import Onnx, TensorRT
from stagecast.runtime.backends.signature import Signature, resolve_profile
from stagecast.runtime.backends.target import RTX, Target, resolve_target
from stagecast.runtime.backends.tensorrt_builder import build_engine
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.records import GraphRecord
from tests.support import feeds_of, stage_of


def built(model, folder, *inputs, signature=None):
    """`inputs` give the sizes of dynamic axes."""
    signature = signature or Signature.of(model)
    save_model(model, folder / "graph.onnx")
    check_graph(folder / "graph.onnx")
    return build_engine(folder / "graph.onnx", signature, _profile(signature, inputs), resolve_target(TensorRT()))


def runner_of(model, folder, *inputs):
    (folder / "engine").write_bytes(built(model, folder, *inputs))
    signature = Signature.of(model)
    profile = _profile(signature, inputs)
    return TensorRTRunner("net/graph", folder / "engine", signature, profile, resolve_target(TensorRT()))


def _profile(signature, inputs):
    declared = {name: border.shape for name, border in signature.inputs.items()}
    seen = {name: tensor.shape for name, tensor in zip(declared, inputs, strict=False)}
    return resolve_profile(declared, [seen], {}, {})


def for_tensorrt_rtx(module, inputs, folder, precision="fp32", **fields):
    """The graph that TensorRT-RTX's engine is built from."""
    model, rewrites = export_stage(*stage_of(module, *inputs, **fields), Onnx(dynamo=False))
    model = convert_precision(model, precision, [feeds_of(*inputs)]).model
    onnx.save(model, folder / "shipped.onnx")
    record = GraphRecord(signature=Signature.of(model), rewrites=rewrites)
    with engine_source(folder / "shipped.onnx", record, Target(package=RTX, version="", gpu="")) as source:
        return onnx.load(source)
