import json
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

import stagecast
from stagecast.errors import StagecastError
from stagecast.lidar.simulator import SimulatedScenes
from stagecast.runtime.bundle import open_bundle
from stagecast.verify.bundle_checks import check_against_bundle
from stagecast.verify.measurements import Measurements
from stagecast.verify.verdict import judge
from tests.models.detection import assert_same_boxes, shipped_model
from tests.support import HAS_GPU, on_both
from tests.workflow.onnx_on_arrays import check_on_cpu
from tests.workflow.vehicle import Vehicle

DEMO = "centerpoint_demo"
FEW_SCENES = {"target": "stagecast.lidar.simulator:SimulatedScenes", "args": {"frames": 4}}


@on_both
def test_a_bundle_made_with_no_gpu_stands_alone(project, tmp_path):
    project.use_shipped(DEMO, args={"layout": "autoware", "max_pillars": 9000}, stages={}, data=FEW_SCENES)
    project.edit(DEMO, precisions=["fp16"], onnx={"dynamo": False}, tensorrt={"gpu": "portable"})
    assert "pass --partial" in project.stagecast("bundle", "--cores", "2", succeeds=False)
    output = project.stagecast("bundle", "--cores", "2", "--partial")
    assert output.endswith(f"bundle: {next(Path('results').rglob('bundle'))}\n")
    bundle = Path(shutil.move(next(Path("results").rglob("bundle")), tmp_path / "on the vehicle"))
    for folder in ("results", "config", ".stagecast"):
        shutil.rmtree(folder)

    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=bundle, check=True)
    assert "not executed" in (bundle / "PARTIAL.txt").read_text()
    parameters = yaml.safe_load((bundle / "centerpoint_ml_package.param.yaml").read_text())["/**"]["ros__parameters"]
    assert (parameters["model_params"]["max_voxel_size"], parameters["model_params"]["downsample_factor"]) == (9000, 2)
    encoder = json.loads((bundle / "bundle.json").read_text())["graphs"]["pts_voxel_encoder_centerpoint"]
    assert all(f"--{end}Shapes=input_features:9000x32x11" in encoder["trtexec"] for end in ("min", "opt", "max"))
    points = SimulatedScenes(seed=9)[0]["points"]
    assert_same_boxes(shipped_model(DEMO), points, stagecast.load(bundle, "onnx")({"points": points}))

    vehicle = Vehicle(tmp_path)
    assert "built" in vehicle.stagecast("build", bundle)
    output = vehicle.stagecast("verify", bundle, succeeds=HAS_GPU)
    assert output.count("executed  tensorrt/cuda") == 2 if HAS_GPU else "no GPU" in output
    if HAS_GPU:
        with pytest.warns(UserWarning, match="partial"):
            assert_same_boxes(shipped_model(DEMO), points, stagecast.load(bundle)({"points": points}))
    (bundle / "pts_voxel_encoder_centerpoint.onnx").write_bytes(b"cut")
    assert "differs from SHA256SUMS" in vehicle.stagecast("build", bundle, succeeds=False)


def test_a_failed_variant_is_not_bundled(project):
    project.write("config/config.yaml", "bundle_partial: true")
    project.use("OneGraph", verification={"tolerance": 1e-9})
    with pytest.raises(StagecastError, match="verification failed"):
        project.make("bundle")
    assert not list(Path("results").rglob("bundle.json"))


def assert_verified_by_its_boxes(bundle, folder, plugins):
    def failures(check):
        report = judge(bundle.plan, bundle.manifest, {stage: Measurements(checks=[check])}, bundle.verification)
        statuses = {each.name: each.status for each in report.checks[0].findings}
        assert "skipped" not in statuses.values()
        assert (report.verdict == "failed") == ("failed" in statuses.values())
        return {name for name, status in statuses.items() if status == "failed"}

    def changed(change):
        """The same frames' outputs again, since the stand-ins are slow."""
        frames = iter(outputs)
        runner = mock.Mock(executed_by="", side_effect=lambda _: change(next(frames)))
        return failures(check_against_bundle(bundle, folder, stage, lambda: runner))

    stage, outputs = "bevfusion_lidar", []
    check = check_on_cpu(bundle, folder, stage, plugins, lambda each: outputs.append(each) or each)
    assert (failures(check), check.frames) == (set(), 2)
    assert not changed(lambda each: {name: values[..., ::-1] for name, values in each.items()})
    swapped_sizes = [0, 1, 2, 4, 3, *range(5, 10)]
    assert changed(lambda each: each | {"bbox_pred": each["bbox_pred"][swapped_sizes]}) == {"boxes.size"}
    assert changed(lambda each: each | {"label_pred": each["label_pred"] * 0})
    assert changed(lambda each: each | {"score": each["score"] * float("nan")}) == {"boxes"}


@torch.no_grad()
def test_bevfusions_single_graph_decoded_as_the_node_does_gives_the_models_boxes(project):
    import onnx
    from onnx.reference import ReferenceEvaluator

    from tests.lidar.test_sparse_plugin import GetIndicePairsImplicitGemm, ImplicitGemm

    name = "bevfusion_demo"
    project.write("config/config.yaml", "bundle_partial: true")
    report = project.use_shipped(
        name, args={"layout": "autoware"}, stages={}, data=FEW_SCENES, precisions=["fp16"], verification={}
    ).deploy(name)
    assert report.verdict == "partial", report.failures
    project.make("bundle", model=name)
    bundle = Path("results", name, "fp16", report.target, "bundle")
    node = yaml.safe_load((bundle / "ml_package_bevfusion_lidar.param.yaml").read_text())["/**"]["ros__parameters"]
    graph = onnx.load(bundle / "bevfusion_lidar.onnx")
    borders = [(each.name, each.type.tensor_type.elem_type) for each in (*graph.graph.input, *graph.graph.output)]
    assert borders == [
        ("voxels", 1),
        ("coors", 6),
        ("num_points_per_voxel", 6),
        ("bbox_pred", 1),
        ("score", 1),
        ("label_pred", 7),
    ]
    assert (node["trt_precision"], node["image_feature_channel"]) == ("strongly-typed", 0)
    description = open_bundle(bundle)
    for limits in description.graphs["bevfusion_lidar"].profile.values():
        assert [limits.min[0], limits.opt[0], limits.max[0]] == node["voxels_num"] == [1, 20_000, 40_000]
    assert_verified_by_its_boxes(description, bundle, [GetIndicePairsImplicitGemm, ImplicitGemm])

    points, pipeline = SimulatedScenes(seed=9)[0]["points"], project.load("pytorch", name)
    pipeline.steps[0].run(context := pipeline.start({"points": points}))
    assert context["coors"][:, 0].max() < 40  # z comes first
    evaluator = ReferenceEvaluator(graph, new_ops=[GetIndicePairsImplicitGemm, ImplicitGemm])
    values, scores, labels = map(
        torch.tensor, evaluator.run(None, {name: context[name].numpy() for name, _ in borders[:3]})
    )
    centers = [
        values[axis] * node["out_size_factor"] * node["voxel_size"][axis] + node["point_cloud_range"][axis]
        for axis in range(2)
    ]
    boxes = torch.stack(
        [*centers, values[2], *values[3:6].exp(), torch.atan2(values[6], values[7]), *values[8:]], dim=1
    )
    expected = pipeline.model(points)
    nearest = (
        torch.cdist(expected["boxes"][:, :2], boxes[:, :2])
        .add((expected["scores"][:, None] - scores).abs())
        .argmin(dim=1)
    )
    assert len(nearest) > 5
    assert torch.equal(labels[nearest], expected["labels"])
    torch.testing.assert_close(boxes[nearest], expected["boxes"], atol=0.1, rtol=0)
