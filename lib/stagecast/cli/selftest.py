"""`stagecast doctor --selftest`: small engines, built here and, on a GPU, compared with PyTorch."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
import torch
from torch import nn

from stagecast.errors import BackendError
from stagecast.graph.export.exporter import export_stage
from stagecast.graph.files import save_model
from stagecast.graph.precision.convert import convert_precision
from stagecast.graph.quantization.formats import FORMATS
from stagecast.graph.quantization.quantizer import Quantizer
from stagecast.model.config import Onnx, Quantization, TensorRT, float_precision
from stagecast.model.stages import GraphStage
from stagecast.runtime.backends.pytorch import TorchRunner
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.backends.target import Target, resolve_target
from stagecast.runtime.backends.tensorrt_builder import build_engine
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner

# The largest error, as a share of the largest output. TensorRT may compute fp32 in TF32.
LIMITS = {"fp32": 0.005, "fp16": 0.005, "int8": 0.05, "fp8": 0.1}


def selftest() -> Iterator[str]:
    """Fails if fp32 or fp16 does. Not every card and release has the 8-bit kernels."""
    target = resolve_target(TensorRT())
    failed = []
    torch.manual_seed(0)
    layers = {"convolution": (nn.Conv2d(32, 32, 3), [1, 32, 16, 16]), "linear": (nn.Linear(64, 64), [32, 64])}
    for name, (layer, shape) in layers.items():
        stage = GraphStage(name, nn.Sequential(layer, nn.ReLU()), ("x",), ("y",))
        inputs = {"x": torch.randn(shape)}
        exported, _ = export_stage(stage, inputs, Onnx(dynamo=False))
        for precision in LIMITS:
            try:
                outcome = _try(stage, exported, inputs, precision, target)
            except BackendError as error:
                outcome = "FAILED: " + " ".join(line.strip() for line in str(error).splitlines()[:2])
                if precision not in FORMATS:
                    failed.append(f"{precision} {name}")
            yield f"{precision} {name}: {outcome}"
    if failed:
        raise BackendError(f"the self-test failed for {', '.join(failed)}.")


def _try(
    stage: GraphStage, exported: onnx.ModelProto, inputs: dict[str, torch.Tensor], precision: str, target: Target
) -> str:
    frames = [{name: tensor.numpy() for name, tensor in inputs.items()}]
    if precision in FORMATS:
        quantizer = Quantizer(exported, lambda: frames, Quantization())
        exported = quantizer.quantized(precision, quantizer.candidates)
    model = convert_precision(exported, float_precision(precision), frames).model
    signature = Signature.of(model)
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder) / "test.onnx"
        engine = Path(folder) / "test.engine"
        save_model(model, graph)
        engine.write_bytes(build_engine(graph, signature, {}, target))
        if target.is_portable:
            return "built, but not run, since there is no GPU"
        actual = TensorRTRunner(stage.name, engine, signature, {}, target)(inputs)["y"].cpu()
    expected = TorchRunner(stage, "cpu")(inputs)["y"]
    error = float((actual - expected).abs().max() / expected.abs().max())
    if not error <= LIMITS[precision]:  # so that NaN fails too
        raise BackendError(f"it ran, but differs from PyTorch by {error:.1%} of the largest output.")
    return f"built and run, within {error:.2%} of PyTorch"
