"""BEVFusion's baselines: eager glue, an unrewritten dense engine, and the sparse encoder in either of two ways."""

import copy
from pathlib import Path

import torch
from torch import nn

from benchmarks.contenders import Step
from benchmarks.engines import arithmetic_floor_ms, plain_engine, profile_of
from stagecast.lidar.sparse import SparseConv3d, SparseSequential
from stagecast.lidar.sparse.convert import deployable_copy
from stagecast.lidar.voxels import voxelize
from stagecast.model.stages import graph_stages
from stagecast.models.bevfusion import BEVFusion
from stagecast.models.bevfusion.coder import Proposals
from stagecast.models.bevfusion.encoder import ResidualBlock
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.pipeline import StagedPipeline
from stagecast.runtime.timing import engine_ms


def plain(model: BEVFusion, points: torch.Tensor, folder: Path) -> list[Step]:
    """Eager tables, and an engine of Gather and Gemm."""
    sparse, dense = graph_stages(model.build_stages())
    glue: list[Step] = [
        ("voxelize", lambda points: voxelize(points, model.grid, model.points_per_voxel)),
        ("tables", lambda voxels: {sparse.inputs[0]: voxels[0], **sparse.module.layout.build_eagerly(voxels[1])}),
    ]
    inputs = glue[1][1](glue[0][1](points))
    encoder = plain_engine(sparse, lambda: inputs, profile_of(sparse, inputs), folder)
    head = plain_engine(dense, lambda: encoder(inputs), {}, folder)
    return [
        *glue,
        (sparse.name, encoder),
        (dense.name, head),
        ("decode", lambda outputs: model.coder.decode(Proposals(**outputs))),
    ]


def spconv_triton(model: BEVFusion, points: torch.Tensor, folder: Path) -> list[Step]:
    """That library's layers in fp16, with BatchNorm folded in."""
    import spconv_triton.pytorch as spconv

    class Residual(spconv.SparseModule):
        def __init__(self, block: ResidualBlock) -> None:
            super().__init__()
            self.conv1, self.conv2 = converted(block.conv1), converted(block.conv2)

        def forward(self, x: spconv.SparseConvTensor) -> spconv.SparseConvTensor:
            y = self.conv1(x)
            y = self.conv2(y.replace_feature(y.features.relu_()))
            return y.replace_feature(y.features.add_(x.features).relu_())

    def converted(module: nn.Module) -> nn.Module:
        if isinstance(module, SparseSequential):
            return spconv.SparseSequential(*map(converted, module))
        if not isinstance(module, SparseConv3d):
            return Residual(module) if isinstance(module, ResidualBlock) else copy.copy(module)
        kind, geometry = spconv.SubMConv3d if module.submanifold else spconv.SparseConv3d, module.geometry
        sizes = (module.weight.shape[-1], len(module.weight), geometry.kernel, geometry.stride, geometry.padding)
        conv = kind(*sizes, bias=True, indice_key=module.indice_key)
        conv.load_state_dict(module.state_dict())
        return conv

    encoder = model.pts_middle_encoder
    folded = deployable_copy(encoder, (torch.ones(2, 5), torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]]).int()))
    layers = converted(SparseSequential(folded.conv_input, folded.encoder_layers, folded.conv_out)).cuda().half().eval()

    def encode(voxels: tuple[torch.Tensor, torch.Tensor]) -> dict[str, torch.Tensor]:
        grid = layers(spconv.SparseConvTensor(encoder.encoded(voxels[0]).half(), voxels[1], encoder.shape, 1)).dense()
        return {"lidar_bev": grid.permute(0, 1, 4, 2, 3).flatten(1, 2).float()}

    steps: list[Step] = [
        ("voxelize", lambda points: voxelize(points, model.grid, model.points_per_voxel)),
        ("sparse_encoder", encode),
    ]
    dense = graph_stages(model.build_stages())[1]
    head = plain_engine(dense, lambda: encode(steps[0][1](points)), {}, folder)
    return [*steps, (dense.name, head), ("decode", lambda outputs: model.coder.decode(Proposals(**outputs)))]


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
