import pytest
import torch

from stagecast.errors import ConfigError, InputError
from stagecast.lidar.simulator import SimulatedScenes
from stagecast.lidar.sparse import SparseConv3d
from stagecast.models.bevfusion import BEVFusion
from stagecast.models.bevfusion.coder import Proposals, QueryCoder
from stagecast.models.bevfusion.encoder import SparseEncoder
from stagecast.models.bevfusion.kernels import decode_boxes, encode_means
from tests.models.detection import assert_same_boxes, shipped_model, vehicle_recall_and_precision
from tests.support import BACKENDS, DEVICE, assert_good, on_both

DEMO = "bevfusion_demo"


def test_the_demo_detects_vehicles_in_scenes_that_it_was_not_fitted_on():
    assert min(vehicle_recall_and_precision(shipped_model(DEMO), SimulatedScenes(frames=50, seed=12345))) >= 0.7


@pytest.mark.parametrize("norm_act", [True, False])
def test_the_full_size_architecture(norm_act):
    model = BEVFusion(shared_conv_norm_act=norm_act)
    assert sum(isinstance(module, SparseConv3d) for module in model.modules()) == 21
    assert len(model.build_stages()[2].module.layout.convolutions) == 8
    assert (model.pts_middle_encoder.out_channels, model.pts_middle_encoder.map_shape) == (256, (180, 180))
    keys = model.state_dict()
    assert ("bbox_head.shared_norm.weight" in keys, "bbox_head.shared_conv.bias" in keys) == (norm_act, not norm_act)


def test_gradients_stay_finite_with_untracked_objects_and_with_none():
    model, scenes = shipped_model(DEMO).train(), SimulatedScenes(azimuth_steps=180)[:2]
    scenes[0]["labels"]["boxes"][::2, 7:] = torch.nan
    scenes[1]["labels"] = {name: values[:0] for name, values in scenes[1]["labels"].items()}
    model.loss(scenes).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@on_both
@pytest.mark.parametrize("radius", [0.0, 3.0])
def test_the_kernels_decode_as_the_coder_does(radius):
    coder, scores = QueryCoder((-5, -7), (0.6, 0.5), 0.2, radius, 2), torch.rand(50).round(decimals=1)  # with ties
    values = torch.randn(10, 50) * torch.tensor([5, 5, *[1] * 8])[:, None]
    proposals = Proposals(values, scores, torch.randint(4, (50,)), torch.rand(50), torch.randperm(50))
    given = Proposals(*(each.to(DEVICE) for each in proposals))
    boxes, count = decode_boxes(coder, given, torch.tensor(9, device=DEVICE))
    torch.testing.assert_close({name: each[:count].cpu() for name, each in boxes.items()}, coder.decode(proposals))
    assert decode_boxes(coder, given, torch.tensor(0, device=DEVICE))[1] == 0


@on_both
@pytest.mark.parametrize(("features", "octaves", "padding"), [(5, 5, 14), (4, 4, 0)])
def test_the_kernel_encodes_means_as_the_encoder_does(features, octaves, padding):
    bounds = [-38.4, -38.4, -3, 0, 0][:features], [38.4, 38.4, 5, 255, 0.5][:features]
    encoder = SparseEncoder((8, 8, 41), *bounds, (16,), 0, octaves).to(DEVICE)
    means = 10 * torch.rand(70, features, device=DEVICE)
    actual = encode_means(means, encoder.lowest, encoder.frequencies, encoder.phases, torch.float32)
    torch.testing.assert_close(actual, torch.nn.functional.pad(encoder.encoded(means), (0, padding)), atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_deployed_demo_gives_the_models_boxes_on_any_frame(project, backend):
    assert_good(report := project.use_shipped(DEMO, precisions=["fp16"]).deploy(DEMO))
    assert (report.fallbacks, report.caveats) == ([], {})
    if backend == "tensorrt":
        assert "the whole pipeline replays as one CUDA graph" in report.notes
        assert any("attention layers" in note for note in report.notes)
    dense, model = SimulatedScenes(seed=9)[0]["points"], shipped_model(DEMO)
    corners = torch.tensor([[-38.4, -38.4, -3, 0, 0], [38.39, 38.39, 4.99, 255, 0.1]])
    for pipeline in (project.load(backend, DEMO), project.load("pytorch", DEMO, device=DEVICE)):
        for points in (dense, dense[dense[:, 1] > -12], dense[:1], corners, torch.cat([corners, dense])):
            assert_same_boxes(model, points, pipeline({"points": points}))
        for points in (dense[:0], dense + 1000):
            assert pipeline({"points": points})["boxes"].shape == model(points)["boxes"].shape == (0, 9)
        # Scattered points multiply in a strided convolution, so here the second level overflows.
        for count, level in ((60_000, 0), (30_000, 1)):
            with pytest.raises(
                InputError, match=rf"sparse_encoder: this frame has [\d,]+ on axis 'sparse_encoder_voxels_{level}'"
            ):
                pipeline({"points": torch.rand(count, 5) * torch.tensor([38, 38, 4, 1, 0])})


def test_a_misspelt_peak_class_is_refused():
    with pytest.raises(ConfigError, match=r"peak_classes has 'truk'.*Did you mean 'truck'"):
        BEVFusion(
            classes=["car", "truck"], peak_classes=["car", "truk"], point_range=[0, 0, 0, 8, 8, 8], voxel_size=[0.2] * 3
        )


@pytest.mark.slow
def test_the_plugin_form_is_partial_without_the_plugin(project):
    project.use_shipped(DEMO, args={"sparse_form": "plugin"}, stages={}, precisions=["fp16"])
    report = project.deploy(DEMO)
    assert report.verdict == "partial", report.failures
    assert [stage.engine for stage in report.stages if stage.name == "sparse_encoder"] == ["needs_plugin"]
    assert report.fallbacks == ["sparse_encoder: PyTorch runs it in place of onnx"]
