"""Full-size and freshly fitted models on real LiDAR frames, with engines executed."""

import pytest

from tests.support import assert_good
from tests.verify.mutations import DENSE, Mutation, change_output, report_with

pytestmark = pytest.mark.gpu


def boxes_check(report):
    (check,) = (each for each in report.checks if each.subject == "whole pipeline" and each.test == "tensorrt/cuda")
    return {finding.name: finding for finding in check.findings}


@pytest.mark.parametrize("name", ["centerpoint_nuscenes", "bevfusion_nuscenes", "ptv3_nuscenes"])
def test_a_full_size_model_passes_on_ten_sweeps(project, real_data, name):
    project.use_shipped(name, data={"format": "bin", "path": str(real_data / "nuscenes/ten_sweeps")}).run()
    report = project.report(name)
    assert_good(report)
    assert any("seeded" in note for note in report.notes)
    assert boxes_check(report)["labels" if name.startswith("ptv3") else "boxes.center"].status == "held"


def test_a_model_fitted_to_kitti_holds_in_tensorrt_until_a_fault_is_planted(project, real_data):
    name = "centerpoint_demo"
    project.use_shipped(
        name,
        args={"classes": ["car", "truck", "pedestrian", "cyclist"], "point_range": [0, -38.4, -3, 70.4, 38.4, 5]},
        data={"format": "kitti", "path": str(real_data / "kitti"), "verification_frames": 32},
        checkpoint="kitti.safetensors",
        precisions=["fp16"],
        fit={"steps": 500},
        # So loose that only the gates on boxes and on the metric can fail.
        verification={"tolerance": 1000},
    )
    project.stagecast("fit", name, "--device", "cuda", "--output", "kitti.safetensors")
    project.run()
    report = project.report(name)
    assert_good(report)
    findings = boxes_check(report)
    print(*findings.values(), sep="\n")
    assert findings["boxes.lost"].observed == findings["boxes.gained"].observed == 0
    assert int(findings["boxes.lost"].detail.split()[2]) >= 100
    assert findings["mAP drop"].status == "held"

    drop = boxes_check(report_with(project, Mutation(name, DENSE, change_output("reg", add=1))))["mAP drop"]
    print(drop)
    assert drop.status == "failed"
