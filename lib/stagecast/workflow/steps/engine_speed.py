"""How fast a graph that might ship runs on this card."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from stagecast.runtime.backends.tensorrt_builder import build_engine
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.paths import frame_files
from stagecast.runtime.records import Choice
from stagecast.runtime.timing import engine_ms
from stagecast.workflow.job import Job
from stagecast.workflow.steps.shipping import GraphShipper


def trial_engine_ms(job: Job, shipper: GraphShipper, choice: Choice, settings: Mapping[str, Any]) -> float:
    """Builds the engine and times it. `settings` are the engine step's."""
    planned, stage = job.plan.graphs[shipper.stage], shipper.stage
    profile = planned.profile(settings["input_shapes"])
    plugins = job.plugin_libraries
    with tempfile.TemporaryDirectory() as folder:
        graph, engine = Path(folder) / f"{stage}.onnx", Path(folder) / f"{stage}.engine"
        signature = shipper.write(choice, graph).signature
        engine.write_bytes(build_engine(graph, signature, profile, job.target, settings["workspace_size"], plugins))
        label = f"{job.model}/{stage}"
        runner = TensorRTRunner(label, engine, signature, profile, job.target, "cuda", plugins, replay=False)
    return _time(job, stage, runner)


def beside_fp16(job: Job, engine: TensorRTRunner, precision: str) -> str:
    shipper = GraphShipper(job.model, job.plan, job.stage, job.settings["in_fp16"])
    half_ms = trial_engine_ms(job, shipper, shipper.forced("fp16"), job.settings["in_fp16"])
    return speed_note(job.stage, precision, _time(job, job.stage, engine), half_ms)


def speed_note(stage: str, precision: str, own_ms: float, half_ms: float) -> str:
    flag = ". It is SLOWER than fp16" if own_ms > half_ms else ""
    return f"{stage}: the {precision} engine takes {own_ms:.3f} ms, and the fp16 one {half_ms:.3f} ms{flag}"


def _time(job: Job, stage: str, runner: TensorRTRunner) -> float:
    """On the largest calibration frame."""
    frame = frame_files(job.paths.recorded("calibrate", stage))[job.plan.graphs[stage].example]
    return engine_ms(runner, safetensors.torch.load_file(frame))
