"""BEVFusion's plain baseline: eager tables, the sparse encoder as Gather and Gemm, and an unrewritten dense engine."""

from pathlib import Path

import torch

from benchmarks.contenders import Step
from benchmarks.engines import arithmetic_floor_ms, engine_ms, plain_engine
from stagecast.backends.signature import resolve_profile
from stagecast.backends.tensorrt_runner import TensorRTRunner
from stagecast.lidar.voxels import voxelize
from stagecast.models.bevfusion import BEVFusion
from stagecast.models.bevfusion.coder import Proposals
from stagecast.pipeline.staged import StagedPipeline
from stagecast.stages import graph_stages


def plain(model: BEVFusion, points: torch.Tensor, folder: Path) -> list[Step]:
    sparse, dense = graph_stages(model.build_stages())
    glue: list[Step] = [
        ("voxelize", lambda points: voxelize(points, model.grid, model.points_per_voxel)),
        ("tables", lambda voxels: {sparse.inputs[0]: voxels[0], **sparse.module.layout.build_eagerly(voxels[1])}),
    ]
    inputs = glue[1][1](glue[0][1](points))
    shapes = {name: list(inputs[name].shape) for name in sparse.inputs}
    declared = {
        name: [sparse.onnx_dynamic_axes.get(name, {}).get(axis, size) for axis, size in enumerate(shape)]
        for name, shape in shapes.items()
    }
    profile = resolve_profile(declared, [shapes], {axis: each.limit for axis, each in sparse.capacities.items()}, {})
    encoder = plain_engine(sparse, lambda: inputs, profile, folder)
    head = plain_engine(dense, lambda: encoder(inputs), {}, folder)
    return [
        *glue,
        (sparse.name, encoder),
        (dense.name, head),
        ("decode", lambda outputs: model.coder.decode(Proposals(**outputs))),
    ]


def engine_times(pipeline: StagedPipeline, points: torch.Tensor, folder: Path) -> dict[str, dict[str, float]]:
    context = pipeline.start({"points": points})
    pipeline.finish(context, pipeline.steps)
    dense, inputs = graph_stages(pipeline.stages)[1], {"lidar_bev": context["lidar_bev"].float()}
    ours = pipeline.runners[dense.name]
    assert isinstance(ours, TensorRTRunner)
    times = {
        "plain": engine_ms(plain_engine(dense, lambda: inputs, {}, folder), inputs),
        "stagecast": engine_ms(ours, inputs),
    }
    return {dense.name: {**times, "arithmetic floor": arithmetic_floor_ms(dense.module, *inputs.values())}}
