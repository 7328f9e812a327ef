import onnx
import pytest
import torch

from stagecast.errors import InputError
from stagecast.lidar.pillar_rows import pillar_rows
from stagecast.lidar.simulator import SimulatedScenes
from stagecast.models.centerpoint import CenterPoint
from stagecast.models.centerpoint.decode_kernels import decode_boxes
from stagecast.models.centerpoint.head import HeadMaps
from stagecast.models.centerpoint.layouts import RowEncoder, TritonRowEncoder
from stagecast.models.losses import box_loss
from tests.models.detection import assert_same_boxes, shipped_model, vehicle_recall_and_precision
from tests.support import BACKENDS, DEVICE, assert_good, on_both, with_statistics

SMALL = {"point_range": (-4.8, -3.2, -5, 4.8, 3.2, 3), "classes": "abc", "backbone_depths": (0, 0, 0)}
DEMO = "centerpoint_demo"
SCENES = {"target": "stagecast.lidar.simulator:SimulatedScenes"}


def test_the_demo_detects_vehicles_in_scenes_that_it_was_not_fitted_on():
    recall, precision = vehicle_recall_and_precision(shipped_model(DEMO), SimulatedScenes(frames=50, seed=12345))
    assert recall >= 0.8
    assert precision >= 0.8


def test_an_untracked_velocity_has_no_weight_and_no_gradient():
    predicted = torch.zeros(2, 10, requires_grad=True)
    target = torch.ones(2, 10)
    target[0, 8:] = torch.tensor([torch.nan, torch.inf])
    loss = box_loss(predicted, target)
    loss.backward()
    assert loss.item() == pytest.approx((16 + 2 * 0.2) / 2)
    assert predicted.grad[:, 8:].flatten().tolist() == pytest.approx([0, 0, -0.1, -0.1])
    target[0, 0] = torch.nan
    assert box_loss(predicted, target).isnan()


def test_fit_lowers_the_loss_and_overwrites_nothing(project):
    small = {"point_range": [-12.8, -12.8, -3, 12.8, 12.8, 5]}
    data = {
        "target": "stagecast.lidar.simulator:SimulatedScenes",
        "args": {"frames": 4, "extent": 12.8, "azimuth_steps": 90},
    }
    project.use_shipped(DEMO, args=small, fit={"data": data, "steps": 60, "batch_size": 1})
    lines = project.stagecast("fit", DEMO, "--output", "w.safetensors").splitlines()
    first, last = (float(line.split()[-1]) for line in lines if line.startswith("step"))
    assert last < 0.7 * first
    assert "exists" in project.stagecast("fit", DEMO, "--output", "w.safetensors", succeeds=False)


@on_both
@pytest.mark.parametrize(("channels", "slots"), [((32, 32), 32), ((64,), 20), ((12, 20), 5)])
@torch.no_grad()
def test_the_encoder_kernel_gives_the_padded_result_whatever_the_unused_rows_hold(channels, slots):
    model = with_statistics(CenterPoint(**SMALL, encoder_channels=channels, points_per_pillar=slots)).to(DEVICE)
    points = torch.cat([torch.randn(60, 5), 0.1 * torch.randn(300, 5)])
    features, starts, sizes, *_ = pillar_rows(points, model.grid, slots, 100, fixed=True)
    clean = [each.to(DEVICE) for each in (features, starts, sizes)]
    dirty = [torch.cat([clean[0], clean[0] * torch.nan]), *clean[1:]]
    expected = RowEncoder(model.pts_voxel_encoder, slots)(*clean)
    for encoder in (RowEncoder, TritonRowEncoder):
        torch.testing.assert_close(encoder(model.pts_voxel_encoder, slots)(*dirty), expected, atol=1e-3, rtol=1e-3)


@on_both
@pytest.mark.parametrize(
    "args",
    [
        {"proposals_per_class": 10},
        {"score_threshold": 0.9},
        {"nms_radius": 0, "proposals_per_class": 7},
        {"score_threshold": 0.9999, "nms_radius": 2.0, "proposals_per_class": 10},
        {"nms_per_class": True, "nms_radius": 8.0, "proposals_per_class": 10},
        {"tasks": [1, 2], "task_nms_radii": [9.0, 0], "proposals_per_class": 25},
        {"tasks": [2, 1], "task_nms_iou": 0.05, "proposals_per_class": 25, "voxel_size": (0.02, 0.02, 8)},
        {"tasks": [3], "score_threshold": 0.94, "proposals_per_class": 30},
    ],
)
def test_the_decode_kernels_give_the_eager_boxes(args):
    coder = CenterPoint(**SMALL, **args, max_boxes=20).coder
    tasks = len(args.get("tasks", [3]))
    widths = [3, *(tasks * width for width in (2, 1, 3, 2, 2))]
    maps = HeadMaps(*torch.randn(1, 31, 47, sum(widths), device=DEVICE).permute(0, 3, 1, 2).split(widths, dim=1))
    boxes, rows = decode_boxes(coder, maps, torch.tensor(1, device=DEVICE))
    torch.testing.assert_close(
        {name: values[:rows] for name, values in boxes.items()}, coder.decode(maps), atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("layout", ["points", "autoware"])
def test_a_deployed_demo_gives_the_models_boxes_on_any_frame(project, backend, layout):
    changes = {"stages": {}} if layout == "autoware" else {}
    project.use_shipped(
        DEMO,
        args={"layout": layout, "max_pillars": 9000},
        precisions=["fp16"],
        onnx={"dynamo": False},
        **changes,
    )
    assert_good(project.deploy(DEMO))
    dense = SimulatedScenes(seed=9)[0]["points"]
    model = shipped_model(DEMO)
    for pipeline in (project.load(backend, DEMO), project.load("pytorch", DEMO, device=DEVICE)):
        # The third has the first one's bucket, so it shows whatever that left in a buffer.
        for points in (dense, dense[dense[:, 0] > 0], dense[dense[:, 1] > -12], dense[:1], dense.double()):
            assert_same_boxes(model, points, pipeline({"points": points}))
        for points in (dense[:0], dense + 1000):
            assert pipeline({"points": points})["boxes"].shape == model(points)["boxes"].shape == (0, 9)
        with pytest.raises(
            InputError,
            match=r"encoder\w*: this frame has [\d,]+ on axis 'pillars'; the model's capacity is 9,000",
        ):
            pipeline(
                {"points": torch.rand(40_000, 5) * torch.tensor([38, 38, 1, 1, 0]) * torch.randn(40_000, 5).sign()}
            )
        with pytest.raises(InputError, match=r"expected \[N, 5\]"):
            pipeline({"points": dense[:, :4]})

    if layout == "autoware":
        encoder, head = (
            onnx.load(f"results/{DEMO}/fp16/pts_{name}_centerpoint.onnx").graph
            for name in ("voxel_encoder", "backbone_neck_head")
        )
        borders = [*encoder.input, *encoder.output, *head.input, *head.output]
        names = [
            "input_features",
            "pillar_features",
            "spatial_features",
            "heatmap",
            "reg",
            "height",
            "dim",
            "rot",
            "vel",
        ]
        assert [each.name for each in borders] == names
        assert {each.type.tensor_type.elem_type for each in borders} == {onnx.TensorProto.FLOAT}


@torch.no_grad()
def test_the_autoware_graphs_decoded_as_the_node_does_give_the_models_boxes(project):
    changes = {
        "stages": {},
        "precisions": ["fp16"],
        "onnx": {"dynamo": False},
        "data": {**SCENES, "args": {"frames": 2}},
    }
    project.use_shipped(DEMO, args={"layout": "autoware", "max_pillars": 9000}, **changes).deploy(DEMO)
    pipeline = project.load("onnx", DEMO)
    points = SimulatedScenes(seed=9)[0]["points"]
    context = pipeline.start({"points": points})
    pipeline.finish(context, pipeline.steps)
    expected = shipped_model(DEMO)(points)
    y, x = expected["proposals"] % 96**2 // 96, expected["proposals"] % 96
    reg, (z,), (width, length, height), rot, vel = (context[name][0, :, y, x] for name in HeadMaps._fields[1:])
    centers = [0.8 * (x + reg[0]) - 38.4, 0.8 * (y + reg[1]) - 38.4, z]
    yaw = (-torch.atan2(*rot) - torch.pi / 2 + torch.pi) % (2 * torch.pi) - torch.pi
    boxes = torch.stack([*centers, length.exp(), width.exp(), height.exp(), yaw, *vel], dim=1)
    assert len(boxes) > 5
    torch.testing.assert_close(boxes, expected["boxes"], atol=0.03, rtol=0)
