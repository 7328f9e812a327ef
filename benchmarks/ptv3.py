"""PTv3's baselines. Both use the model's own vectorized serialization, in its eager form."""

import copy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.contenders import Step
from benchmarks.engines import plain_engine, profile_of
from stagecast.lidar.levels import Level, Serialized
from stagecast.model.stages import graph_stages
from stagecast.models.ptv3 import PTv3
from stagecast.models.ptv3.graphs import OUTPUTS
from stagecast.models.ptv3.model import named_tables, per_point
from stagecast.models.ptv3.network import PLAIN, Block, Layers
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.pipeline import StagedPipeline
from stagecast.runtime.timing import engine_ms

# Every frame has its own sizes, so the modes that record CUDA graphs would record one for each frame.
COMPILE_MODES = ["default"]


def plain(model: PTv3, points: torch.Tensor, folder: Path) -> list[Step]:
    steps: list[Step] = [("serialize_points", lambda points: named_tables(*model.serialize(points)))]
    context = steps[0][1](points)
    for stage in graph_stages(model.build_stages()):
        engine = plain_engine(stage, context.copy, profile_of(stage, context), folder)
        steps.append((stage.name, lambda context, engine=engine: context | engine(context)))
        context = steps[-1][1](context)
    return [*steps, ("label_points", lambda context: per_point(*map(context.get, (*OUTPUTS, "point_voxels"))))]


def torch_compile(model: PTv3, mode: str) -> list[Step]:
    """Layers of one width share their compiled code, which spares minutes of compiling."""
    half = copy.deepcopy(model).half()
    torch._dynamo.config.recompile_limit = 64
    layers = {
        name: torch.compile(getattr(PLAIN, name), mode=mode, dynamic=True) for name in ("block", "pool", "unpool")
    }

    def on_one_curve(
        block: Block, x: torch.Tensor, level: Level, curve: int, skip: torch.Tensor | None
    ) -> torch.Tensor:
        tables = Level(level.neighbours, [level.windows[curve]], [level.places[curve]], None, None)
        return layers["block"](block, x, tables, 0, skip)

    run = SimpleNamespace(stem=PLAIN.stem, linear=PLAIN.linear, **layers | {"block": on_one_curve})
    run.blocks = partial(Layers.blocks, run)

    def network(given: tuple[torch.Tensor, Serialized]) -> tuple[torch.Tensor, ...]:
        features, (levels, _, point_voxels) = given
        logits = half.seg3d_head(half.encoder(features.half(), levels, run), levels, run)
        return *PLAIN.classify(logits.float()), point_voxels

    return [
        ("serialize_points", model.serialize),
        ("encoder, seg3d_head", network),
        ("label_points", lambda results: per_point(*results)),
    ]


def engine_times(pipeline: StagedPipeline, points: torch.Tensor, folder: Path) -> dict[str, dict[str, float]]:
    """Each engine alone. A pipeline of accelerated modules has none."""
    context = pipeline.start({"points": points})
    times = {}
    for step in pipeline.steps:
        runner = pipeline.runners.get(step.name)
        if isinstance(runner, TensorRTRunner):
            times[step.name] = {"stagecast": engine_ms(runner, context)}
        step.run(context)
    return times
