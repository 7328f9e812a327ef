"""CenterPoint's baselines. Both use the model's own eager, vectorized glue."""

import copy
import dataclasses
from pathlib import Path

import torch

from benchmarks.cases import NODE_PILLARS
from benchmarks.contenders import Step
from benchmarks.engines import Tensors, arithmetic_floor_ms, plain_engine
from stagecast import GraphStage
from stagecast.lidar import pillars
from stagecast.model.config import ShapeRange
from stagecast.model.stages import graph_stages
from stagecast.models.centerpoint import CenterPoint
from stagecast.models.centerpoint.head import HeadMaps
from stagecast.models.centerpoint.layouts import autoware_layout, dense_network
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.pipeline import StagedPipeline
from stagecast.runtime.timing import device_ms, engine_ms


def without_nms(model: CenterPoint) -> None:
    model.coder = dataclasses.replace(model.coder, nms_radius=0)


def plain(model: CenterPoint, points: torch.Tensor, folder: Path) -> list[Step]:
    usual = len(pillars.voxelize(points, model.grid, model.points_per_pillar).cells)
    encoder, dense = _plain_engines(model, points, folder, (1, usual, model.max_pillars))
    return [
        ("voxelize", lambda points: pillars.voxelize(points, model.grid, model.points_per_pillar)),
        ("decorate", lambda grouped: (pillars.decorate(grouped, model.grid), grouped.cells)),
        ("pillar_encoder", lambda pair: (encoder({"input_features": pair[0]})["pillar_features"], pair[1])),
        ("scatter", lambda pair: pillars.scatter(pair[0][:, 0], pair[1], model.grid)),
        ("backbone_neck_head", lambda canvas: HeadMaps(**dense({"spatial_features": canvas}))),
        ("decode", lambda maps: model.coder.decode(maps)),
    ]


def torch_compile(model: CenterPoint, mode: str) -> list[Step]:
    half = copy.deepcopy(model).half().to(memory_format=torch.channels_last)
    dense, coder = dense_network(half), model.coder

    # The number of pillars changes with each frame, so this part cannot be a CUDA graph.
    @torch.compile(dynamic=True)
    def canvas_of(grouped: pillars.Pillars) -> torch.Tensor:
        features = half.pts_voxel_encoder(pillars.decorate(grouped, model.grid).half())
        return pillars.scatter(features[:, 0], grouped.cells, model.grid).contiguous(memory_format=torch.channels_last)

    candidates_of = torch.compile(lambda canvas: coder.candidates(dense(canvas)), mode=mode, dynamic=False)
    # Voxelization stays eager: compiled, its division becomes a reciprocal and moves points between cells.
    return [
        ("voxelize", lambda points: pillars.voxelize(points, model.grid, model.points_per_pillar)),
        ("decorate, encode, scatter", canvas_of),
        ("backbone_neck_head, top k", candidates_of),
        ("select", lambda candidates: model.coder.select(candidates)),
    ]


def engine_times(pipeline: StagedPipeline, points: torch.Tensor, folder: Path) -> dict[str, dict[str, float]]:
    """Each engine alone, beside its plain export. With Autoware's layout, at the node's fixed shapes."""
    model = pipeline.model
    assert isinstance(model, CenterPoint)
    context = pipeline.start({"points": points})
    pipeline.finish(context, pipeline.steps)
    encoder, dense = graph_stages(pipeline.stages)
    is_node = model.layout == "autoware"
    usual = int(context["pillar_count"])
    baselines = _plain_engines(model, points, folder, (NODE_PILLARS,) * 3 if is_node else (1, usual, model.max_pillars))

    def compare(stage: GraphStage, baseline: TensorRTRunner) -> dict[str, float]:
        ours, times = pipeline.runners[stage.name], {"plain": engine_ms(baseline, context)}
        if isinstance(ours, TensorRTRunner):
            return times | {"stagecast": engine_ms(ours, context)}
        # The accelerated network skips what no point reaches, so a canvas with no empty cell is its worst case.
        full = {"spatial_features": torch.rand_like(context["spatial_features"])}
        return times | {"stagecast": device_ms(lambda: ours(context)), "full canvas": device_ms(lambda: ours(full))}

    floor = arithmetic_floor_ms(dense.module, context["spatial_features"].float())
    times = {dense.name: {**compare(dense, baselines[1]), "arithmetic floor": floor}}
    return {encoder.name: compare(encoder, baselines[0]), **times} if is_node else times


def _plain_engines(
    model: CenterPoint, points: torch.Tensor, folder: Path, counts: tuple[int, ...]
) -> list[TensorRTRunner]:
    def example() -> Tensors:
        grouped = pillars.voxelize(points, model.grid, model.points_per_pillar)
        features = pillars.decorate(grouped, model.grid)
        canvas = pillars.scatter(model.pts_voxel_encoder(features)[:, 0], grouped.cells, model.grid)
        return {"input_features": features, "spatial_features": canvas}

    shapes = ([count, model.points_per_pillar, model.point_features + pillars.DECORATIONS] for count in counts)
    profile = {"input_features": ShapeRange(**dict(zip(("min", "opt", "max"), shapes, strict=True)))}
    encoder, dense = graph_stages(autoware_layout(model))
    return [plain_engine(encoder, example, profile, folder), plain_engine(dense, example, {}, folder)]
