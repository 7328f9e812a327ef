"""How fast a graph that might ship runs on this card."""

import tempfile
from pathlib import Path

import safetensors.torch

from stagecast.runtime.backends.tensorrt_builder import build_engine
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.records import Choice
from stagecast.runtime.timing import engine_ms
from stagecast.workflow.settings import EngineSettings
from stagecast.workflow.shipping import GraphShipper


def trial_engine_ms(shipper: GraphShipper, choice: Choice, settings: EngineSettings) -> float:
    """Builds the engine and times it."""
    stage = shipper.stage
    target, plugins = settings.target, settings.plugin_libraries
    profile = shipper.declaration.profile(settings.input_shapes)
    with tempfile.TemporaryDirectory() as folder:
        graph, engine = Path(folder) / f"{stage}.onnx", Path(folder) / f"{stage}.engine"
        signature = shipper.write(choice, graph).signature
        engine.write_bytes(build_engine(graph, signature, profile, target, settings.workspace_size, plugins))
        runner = TensorRTRunner(stage, engine, signature, profile, target, "cuda", plugins, replay=False)
    return _time(shipper, runner)


def beside_fp16(shipper: GraphShipper, settings: EngineSettings, engine: TensorRTRunner, precision: str) -> str:
    """A note that compares this engine's time with that of the same graph in fp16."""
    half_ms = trial_engine_ms(shipper, shipper.forced("fp16"), settings)
    return speed_note(shipper.stage, precision, _time(shipper, engine), half_ms)


def speed_note(stage: str, precision: str, own_ms: float, half_ms: float) -> str:
    flag = ". It is SLOWER than fp16" if own_ms > half_ms else ""
    return f"{stage}: the {precision} engine takes {own_ms:.3f} ms, and the fp16 one {half_ms:.3f} ms{flag}"


def _time(shipper: GraphShipper, runner: TensorRTRunner) -> float:
    return engine_ms(runner, safetensors.torch.load_file(shipper.example))
