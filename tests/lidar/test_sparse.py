"""Sparse convolution against dense conv3d and spconv, in each of its forms."""

import copy
import random
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from stagecast.errors import DeclarationError, InputError
from stagecast.lidar.grid import VoxelGrid
from stagecast.lidar.sparse import SparseConv3d, SparseSequential, SparseTensor, SubMConv3d, sparse_stages, tables
from stagecast.lidar.sparse.convert import deployable_copy
from stagecast.lidar.sparse.gemm_kernel import implicit_gemm
from stagecast.lidar.sparse.table_kernels import build_tables
from stagecast.lidar.sparse.tile_kernels import group_into_tiles
from stagecast.lidar.voxel_kernels import average_points
from stagecast.lidar.voxels import voxelize
from stagecast.model.building import build_model
from stagecast.model.config import Factory
from stagecast.models.bevfusion.encoder import ResidualBlock
from stagecast.runtime.backends.pytorch import AcceleratedRunner, TorchRunner
from stagecast.runtime.pipeline import StagedPipeline
from tests.lidar.test_pillars import crowded_cloud
from tests.support import DEVICE, HAS_GPU, Function, assert_good, on_both, operators, with_statistics

SHAPE = (9, 12, 7)


def voxels(count, channels=5, batch_size=1):
    """In no order, and with the grid's two far corners among them."""
    cells = batch_size * int(np.prod(SHAPE))
    keys = torch.cat([torch.tensor([cells - 1, 0]), 1 + torch.randperm(cells - 2)])[:count]
    return torch.randn(count, channels), tables.indices_of(keys, SHAPE)


def random_conv(seed):
    draw = random.Random(seed)

    def triple(*values):
        return [draw.choice(values) for _ in range(3)]

    if seed % 2:
        return SubMConv3d, {"kernel_size": [3, *triple(1, 3)[1:]], "dilation": triple(1, 1, 2)}
    stretch = {"stride": triple(1, 2, 3)} if seed % 8 else {"dilation": triple(1, 2)}
    return SparseConv3d, {"kernel_size": [3, *triple(1, 2, 3)[1:]], "padding": triple(0, 1), **stretch}


def network_of(*layers):
    return Function(
        lambda self, features, indices: self.net(SparseTensor(features, indices, SHAPE)).dense(),
        net=SparseSequential(*layers),
    )


def residual_network():
    down = [SparseConv3d(8, 20, 3, 2, 1, bias=False), nn.BatchNorm1d(20), nn.ReLU()]
    return with_statistics(
        network_of(SubMConv3d(5, 8, 3, indice_key="a"), nn.BatchNorm1d(8), nn.ReLU(), ResidualBlock(8, "a"), *down)
    )


def staged(network, **options):
    return sparse_stages("sparse", network, 5, ("features", "indices"), ("grid",), [500], **options)


@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_it_is_dense_conv3d_on_the_voxels_that_it_keeps(seed):
    kind, options = random_conv(seed)
    conv = kind(5, 4, bias=False, **options)
    features, indices = voxels(60, batch_size=2)
    x = SparseTensor(features, indices, SHAPE, 2)
    geometry = conv.geometry
    arguments = (None, geometry.stride, geometry.padding, geometry.dilation)
    expected = functional.conv3d(x.dense(), conv.weight.permute(0, 4, 1, 2, 3), *arguments)
    if kind is SubMConv3d:
        expected *= x.dense()[:, :1] != 0
    result = conv(x)
    torch.testing.assert_close(result.dense(), expected)
    assert len(result.indices) == expected.any(dim=1).sum()


@pytest.mark.older_stack
@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_it_is_spconv(seed):
    spconv = pytest.importorskip("spconv.pytorch")
    kind, options = random_conv(seed)
    theirs = getattr(spconv, kind.__name__)(5, 4, bias=False, **options)
    ours = kind(5, 4, bias=False, **options)
    ours.load_state_dict(theirs.state_dict())
    x = spconv.SparseConvTensor(*voxels(60), SHAPE, 1)
    torch.testing.assert_close(ours(x).dense(), theirs(x).dense())


@on_both
@pytest.mark.parametrize(("seed", "count"), [(0, 60), (1, 60), (2, 1), (4, 300), (6, 0)])
@torch.no_grad()
def test_device_tables_and_the_triton_gemm_give_the_eager_result_whatever_the_padding_holds(seed, count):
    kind, options = random_conv(seed)
    network = residual_network() if seed == 4 else network_of(kind(5, 20, **options), nn.ReLU()).eval()
    features, indices = voxels(count)
    expected = network(features, indices)
    _, graph = staged(network.to(DEVICE))
    layout = graph.module.layout
    features, indices = torch.cat([features, torch.full((9, 5), torch.nan)]), torch.cat([indices, voxels(9)[1]])
    given = build_tables(layout, indices.to(DEVICE), torch.tensor(count, device=DEVICE))
    for name, table in layout.build_eagerly(indices[:count]).items():
        rows = len(table) if count or "table" not in name else 0
        assert torch.equal(given[name][:rows].cpu(), table[:rows]), name
    arguments = [features.to(DEVICE), *(given[name] for name in graph.inputs[1:])]
    for module in (graph.module, graph.accelerated):
        torch.testing.assert_close(module(*arguments).cpu(), expected, atol=1e-4, rtol=1e-4)


@on_both
@pytest.mark.parametrize("channels_first", [True, False])
@pytest.mark.parametrize(("stride", "depth"), [(2, 3), (3, 2)])
@torch.no_grad()
def test_a_dense_grid_may_be_viewed_as_a_map_as_in_spconv(channels_first, stride, depth):
    def forward(self, features, indices):
        grid = self.conv(SparseTensor(features, indices, SHAPE)).dense(channels_first)
        assert depth in grid.shape
        return grid.view(-1, *grid.shape[3:]) if channels_first else grid.view(*grid.shape[:3], -1)

    network = Function(forward, conv=SparseConv3d(5, 20, 3, (1, 1, stride))).eval()
    features, indices = voxels(60)
    expected = network(features, indices)
    _, graph = staged(network.to(DEVICE))
    given = build_tables(graph.module.layout, indices.to(DEVICE), None)
    for module in (graph.module, graph.accelerated):
        actual = module(features.to(DEVICE), *(given[name] for name in graph.inputs[1:]))
        torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)


@on_both
@pytest.mark.parametrize("count", [300, 131, 0])
@torch.no_grad()
def test_tiles_skip_absent_neighbours_and_change_no_row(count):
    conv = SubMConv3d(16, 20, 3).to(DEVICE)
    features, indices = voxels(300, channels=16)
    indices[:, 3] = indices[:, 3] // 2 * 2  # no voxel has a neighbour above or below
    table = tables.neighbour_table(indices, SHAPE, indices, conv.geometry)
    table[7] = -1
    features = features.to(DEVICE)
    table = table.to(DEVICE)
    residual = torch.randn(300, 20, device=DEVICE)
    rows = torch.tensor([count], dtype=torch.int32, device=DEVICE)
    tiles = group_into_tiles(table, rows)
    assert sorted(tiles.order[:count].tolist()) == list(range(count))
    assert not count or tiles.lengths[0] == 9
    expected = functional.linear(tables.look_up(features, table).flatten(1), conv.weight.flatten(1), conv.bias)
    actual = implicit_gemm(conv, features, tiles, rows, residual)
    torch.testing.assert_close(actual[:count], (expected + residual)[:count], atol=1e-4, rtol=1e-4)


@on_both
@pytest.mark.parametrize("capacity", [900, 50])
def test_the_voxel_kernels_give_the_eager_means(capacity):
    grid = VoxelGrid((-4.8, -3.2, -1, 4.8, 3.2, 1), (0.2, 0.2, 0.25))
    points = crowded_cloud(1)
    means, indices = voxelize(points, grid, 10)
    fast = [each.cpu() for each in average_points(points.to(DEVICE), grid, 10, capacity)]
    rows = min(len(means), capacity)
    assert int(fast[2]) == len(means)
    assert torch.equal(fast[1][:rows], indices[:rows])
    torch.testing.assert_close(fast[0][:rows], means[:rows])


def test_a_key_shared_by_different_kernels_is_an_error():
    network = network_of(SubMConv3d(5, 5, 3, indice_key="a"), SubMConv3d(5, 5, 5, indice_key="a"))
    with pytest.raises(DeclarationError, match=r"'a' is shared by kernels \(3, 3, 3\) and \(5, 5, 5\)"):
        network(*voxels(4))


def test_indices_outside_the_grid_are_an_error():
    features, indices = voxels(4)
    with pytest.raises(InputError, match=r"the grid is \[9, 12, 7\]"):
        network_of(SubMConv3d(5, 5, 3))(features, indices.flip(1))


@on_both
@pytest.mark.parametrize("stray", [[0, 9, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 2**32]])
def test_the_kernels_report_indices_outside_the_grid_through_the_count(stray):
    layout = staged(residual_network())[1].module.layout
    indices = torch.cat([voxels(5)[1].long(), torch.tensor([stray, stray])]).to(DEVICE)
    for count, expected in ((7, -2), (5, 5)):
        given = build_tables(layout, indices, torch.tensor(count, device=DEVICE))
        assert given[layout.count(())].item() == expected


@on_both
def test_a_pipeline_refuses_indices_outside_the_grid_and_goes_on():
    network = residual_network().to(DEVICE)
    stages = _, graph = staged(network)
    runner = AcceleratedRunner(graph, "fp32", DEVICE) if HAS_GPU else TorchRunner(graph, DEVICE)
    pipeline = StagedPipeline(network, stages, {graph.name: runner}, runner.device, cuda_graphs=True)
    features, indices = voxels(30)
    expected = pipeline({"features": features, "indices": indices})
    for _ in range(2):  # recorded, then replayed
        with pytest.raises(InputError, match="grid"):
            pipeline({"features": features, "indices": indices + 1})
    torch.testing.assert_close(pipeline({"features": features, "indices": indices}), expected)


def test_batchnorm_is_folded_on_the_copy_unless_the_convolution_has_another_reader():
    def forward(self, features, indices):
        x = self.first(SparseTensor(features, indices, SHAPE))
        return self.rest(x.replace_feature(self.norm(x.features) + x.features)).dense()

    rest = SparseSequential(SubMConv3d(8, 8, 3), nn.BatchNorm1d(8))
    network = with_statistics(Function(forward, first=SubMConv3d(5, 8, 3), norm=nn.BatchNorm1d(8), rest=rest))
    before = copy.deepcopy(network.state_dict())
    deployed = staged(network)[1].module.network
    assert (type(deployed.norm), type(deployed.rest[1])) == (nn.BatchNorm1d, nn.Identity)
    x = voxels(30)
    torch.testing.assert_close(deployed(*x), network(*x))
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


class NormWithRelu(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu_()


@pytest.mark.parametrize(
    ("kind", "use", "is_folded"),
    [
        (nn.BatchNorm1d, lambda norm, x: norm(x.float().contiguous()).view(x.shape).to(x.dtype), True),
        (nn.BatchNorm1d, lambda norm, x: norm(x) * (x > 0), False),
        (nn.BatchNorm1d, lambda norm, x: norm(x) + x.detach(), False),
        (nn.BatchNorm1d, lambda norm, x: norm(x.relu_()), False),
        (nn.BatchNorm1d, lambda norm, x: norm(norm(x)), False),
        (NormWithRelu, lambda norm, x: norm(x), False),
    ],
)
def test_batchnorm_is_folded_only_where_that_changes_no_result(kind, use, is_folded):
    def forward(self, features, indices):
        return use(self.norm, self.conv(SparseTensor(features, indices, SHAPE)).features)

    network = with_statistics(Function(forward, conv=SubMConv3d(5, 8, 3), norm=kind(8)))
    deployed = deployable_copy(network, voxels(2))
    x = voxels(30)
    torch.testing.assert_close(deployed(*x), network(*x))
    assert isinstance(deployed.norm, nn.Identity) == is_folded


@pytest.mark.older_stack
def test_spconv_layers_with_the_algorithm_of_its_cuda_builds_run_on_the_cpu():
    spconv = pytest.importorskip("spconv.pytorch")
    args = {"in_channels": 5, "out_channels": 4, "kernel_size": 3, "bias": False}
    args["algo"] = spconv.ConvAlgo.MaskImplicitGemm
    with mock.patch("spconv.pytorch.conv.CPU_ONLY_BUILD", False):
        layer = build_model(Factory(target="spconv.pytorch:SubMConv3d", args=args), Path())
    features, indices = voxels(40)
    with torch.no_grad():
        assert layer(spconv.SparseConvTensor(features, indices, [99] * 3, 1)).features.shape == (len(features), 4)


@pytest.mark.older_stack
def test_a_users_spconv_network_deploys_and_matches_spconv(project):
    pytest.importorskip("spconv.pytorch")
    project.copy_example("spconv").run()
    report = project.report("voxel_net", "fp32")
    assert_good(report)
    assert report.checks[-1].findings[0].observed < 1e-4
    assert not {"BatchNormalization", "Mul"} & set(operators(onnx.load("results/voxel_net/fp32/encoder.onnx")))
    # In fp16 the one Mul of each convolution is on its table's integers.
    nodes = onnx.load("results/voxel_net/fp16/encoder.onnx").graph.node
    assert not {"BatchNormalization", "Mul"} & {
        each.op_type for each in nodes if not each.name.endswith("/first_place")
    }
