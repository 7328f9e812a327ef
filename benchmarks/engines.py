"""Engines outside a pipeline: the plain export of a stage, and an engine's own time and floor."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from stagecast import GraphStage
from stagecast.model.config import Onnx, TensorRT
from stagecast.runtime.backends.signature import Profile, Signature, resolve_profile
from stagecast.runtime.backends.target import resolve_target
from stagecast.runtime.backends.tensorrt_builder import build_engine
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.timing import device_ms, summarize, time_frames

Tensors = Mapping[str, torch.Tensor]
CUDA = torch.device("cuda")
ROUNDS, CALLS = 4, 250


def race(contenders: Mapping[str, Callable[[Any], Any]], frames: Sequence[Any]) -> dict[str, dict[str, float]]:
    """The contenders take turns, so that a change in the machine's speed reaches them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, predict in contenders.items():
            times[name] += time_frames(predict, frames, CUDA, CALLS, seconds=0.5)
    return {name: summarize(each) for name, each in times.items()}


def profile_of(stage: GraphStage, inputs: Tensors) -> Profile:
    """What the workflow would choose from this one frame."""
    shapes = {name: list(inputs[name].shape) for name in stage.inputs}
    declared = {
        name: [stage.onnx_dynamic_axes.get(name, {}).get(axis, size) for axis, size in enumerate(shape)]
        for name, shape in shapes.items()
    }
    return resolve_profile(declared, [shapes], stage.capacities, {})


def plain_engine(stage: GraphStage, example: Callable[[], Tensors], profile: Profile, folder: Path) -> TensorRTRunner:
    """The usual recipe: no rewrites, fp16 with fp32 borders, one enqueue a call. Built once per folder."""
    target, path = resolve_target(TensorRT()), folder / f"{stage.name}.engine"
    if not path.exists():
        from stagecast.graph.export.exporter import export_stage
        from stagecast.graph.files import save_model
        from stagecast.graph.precision.convert import convert_precision

        inputs = {name: tensor.cpu() for name, tensor in example().items()}
        exported, _ = export_stage(stage, inputs, Onnx(rewrites=False, fuse_export_attention=False))
        model = convert_precision(exported, "fp16", [{name: t.numpy() for name, t in inputs.items()}]).model
        folder.mkdir(parents=True, exist_ok=True)
        save_model(model, path.with_suffix(".onnx"))
        path.with_suffix(".json").write_text(Signature.of(model).model_dump_json())
        path.write_bytes(build_engine(path.with_suffix(".onnx"), Signature.of(model), profile, target))
    signature = Signature.model_validate_json(path.with_suffix(".json").read_text())
    # It waits for the kernels of each new shape, so that it is never timed on fallback ones.
    return TensorRTRunner(stage.name, path, signature, profile, target, replay=False, specialize=True)


def arithmetic_floor_ms(module: torch.nn.Module, *inputs: torch.Tensor) -> float:
    """The module's multiplications at the rate that this card reaches on a large fp16 product."""
    size = 8192
    matrix = torch.randn(size, size, device=CUDA, dtype=torch.float16)
    rate = 2 * size**3 / device_ms(lambda: matrix @ matrix, 10)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        module(*inputs)
    return counter.get_total_flops() / rate


def kernel_times(work: Callable[[], Any], repeats: int = 20) -> dict[str, float]:
    """Milliseconds per call in each GPU kernel, slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    times = {event.key: event.self_device_time_total / repeats / 1e3 for event in profile.key_averages()}
    return {name: time for name, time in sorted(times.items(), key=lambda item: -item[1]) if time}
