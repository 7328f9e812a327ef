"""Full-size and freshly fitted detectors on real LiDAR frames, with engines executed."""

from pathlib import Path

import pytest

from tests.support import assert_good

pytestmark = pytest.mark.gpu


def boxes_check(report):
    (check,) = (each for each in report.checks if each.subject == "whole pipeline" and each.test == "tensorrt/cuda")
    return {finding.name: finding for finding in check.findings}


@pytest.mark.parametrize("name", ["centerpoint_nuscenes"])
def test_a_full_size_model_passes_on_ten_sweeps(project, real_data, name):
    project.use_shipped(name, data={"format": "bin", "path": str(real_data / "nuscenes/ten_sweeps")}).run()
    assert_good(report := project.report(name))
    assert any("seeded" in note for note in report.notes)
    assert boxes_check(report)["boxes.center"].status == "held"


def test_a_model_fitted_to_kitti_gives_the_same_boxes_in_tensorrt(project, real_data):
    name = "centerpoint_demo"
    project.use_shipped(
        name,
        args={"classes": ["car", "truck", "pedestrian", "cyclist"], "point_range": [0, -38.4, -3, 70.4, 38.4, 5]},
        data={"format": "kitti", "path": str(real_data / "kitti"), "verification_frames": 12},
        checkpoint="kitti.safetensors",
        precisions=["fp16"],
        fit={"steps": 600},
        verification={"tolerance": {"relative": 0.01}},
    )
    project.stagecast("fit", name, "--device", "cuda", "--output", "kitti.safetensors")
    print(project.run().rpartition("checked (largest")[2])
    assert_good(report := project.report(name))
    findings = boxes_check(report)
    print(*findings.values(), sep="\n")
    assert findings["boxes.lost"].observed == findings["boxes.gained"].observed == 0
    assert int(findings["boxes.lost"].detail.split()[2]) >= 50
    assert Path("results", name, "fp16", report.target, "backbone_neck_head.engine").exists()
