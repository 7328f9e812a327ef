"""A real engine for a graph: a portable one where there is no GPU."""

from stagecast.graph.files import check_graph, save_model
from stagecast.model.config import TensorRT
from stagecast.runtime.backends.signature import Signature, resolve_profile
from stagecast.runtime.backends.target import resolve_target
from stagecast.runtime.backends.tensorrt_builder import build_engine


def built(model, folder, *inputs, signature=None):
    """`inputs` give the sizes of dynamic axes."""
    signature = signature or Signature.of(model)
    declared = {name: border.shape for name, border in signature.inputs.items()}
    seen = {name: tensor.shape for name, tensor in zip(declared, inputs, strict=False)}
    save_model(model, folder / "graph.onnx")
    check_graph(folder / "graph.onnx")
    profile = resolve_profile(declared, [seen], {}, {})
    return build_engine(folder / "graph.onnx", signature, profile, resolve_target(TensorRT()))
