import numpy as np
import pytest
import torch

from stagecast.lidar.detection_metric import ERRORS, DetectionMetric
from stagecast.model.config import Verification
from stagecast.verify.gates import Gates
from stagecast.verify.measurements import Check, MetricDrop, Role
from stagecast.verify.metric import MeanMetric, PairedMetric
from stagecast.verify.segmentation_metric import SegmentationMetric
from tests.verify.devkit import CLASSES, devkit_boxes, devkit_values, random_frames


@pytest.mark.parametrize("seed", range(4))
def test_detection_is_the_devkits(seed):
    frames = random_frames(12, seed)
    metric = DetectionMetric(CLASSES)
    for frame in frames:
        metric.add(*frame)
    ours = metric.values()
    for band, near, far in (("", 0, np.inf), (" 30-50 m", 30, 50)):
        theirs = devkit_values(*devkit_boxes(frames, near, far))
        for name in CLASSES:
            assert ours[f"AP {name}{band}"] == pytest.approx(theirs[name][0], abs=1e-6)
        means = [ours[f"mAP{band}"], *(ours[f"{error} error{band}"] for error in ERRORS)]
        assert means == pytest.approx(np.mean(list(theirs.values()), axis=0), abs=1e-4)
    assert 0.2 < metric.scorer()(np.ones(12)) == ours["mAP"] < 0.9


def test_miou_ignores_negative_labels():
    metric = SegmentationMetric(["road", "car"])
    metric.add({"labels": torch.tensor([0, 0, 1, 1])}, torch.tensor([0, 1, 1, -1]))
    metric.add({"labels": torch.tensor([0])}, torch.tensor([0]))
    assert metric.values() == pytest.approx({"mIoU": (2 / 3 + 1 / 2) / 2, "IoU road": 2 / 3, "IoU car": 1 / 2})


def judged(drops, reference=0.8, is_whole_set=False):
    metric = PairedMetric(lambda *_: MeanMetric(lambda predictions, labels: predictions["value"]))
    for drop in drops:
        metric.add({"value": reference}, {"value": reference - drop}, "labels")
    check = Check(subject="", role=Role.BACKEND, ref="", test="", metric=metric.result())
    return Gates(Verification(tolerance=1e9), "fp16", is_whole_set=is_whole_set).judge(check)[0]


@pytest.mark.parametrize(
    ("drops", "status", "detail"),
    [
        ([0.001] * 20, "held", "on 20 frames"),
        ([0.02, 0.03] * 10, "failed", "95% interval 0.02"),
        ([0.4] + [0] * 19, "skipped", "too few frames"),
        ([0] * 3, "skipped", "too few frames"),
        ([0.5] * 2, "failed", "0.8000 to 0.3000"),
    ],
)
def test_the_drop_is_gated_where_the_frames_can_tell(drops, status, detail):
    finding = judged(drops)
    assert (finding.status, finding.can_loosen) == (status, False)
    assert detail in finding.detail


def test_a_reference_that_scores_nothing_proves_nothing():
    assert "proves nothing" in judged([0] * 20, reference=0).detail


@pytest.mark.parametrize(
    ("expected", "on_a_few_frames", "on_the_whole_set"),
    [(0.405, "skipped", "held"), (0.45, "skipped", "failed"), (0.9, "failed", "failed")],
)
def test_an_expected_metric_is_judged_where_the_frames_can_tell(expected, on_a_few_frames, on_the_whole_set):
    metric = MetricDrop(name="mAP", frames=20, reference={"mAP": 0.4}, test={"mAP": 0.4}, interval=(0, 0))
    check = Check(subject="", role=Role.BACKEND, ref="", test="", metric=metric)
    settings = Verification(expected_metric=expected)
    statuses = [Gates(settings, "fp16", is_whole_set=whole).judge(check)[-1].status for whole in (False, True)]
    assert statuses == [on_a_few_frames, on_the_whole_set]


def test_on_the_whole_set_a_drop_beyond_the_gate_fails_though_its_interval_touches_zero():
    drops = [0.53, -0.47] * 250
    assert judged(drops).status == "skipped"
    finding = judged(drops, is_whole_set=True)
    assert (finding.status, finding.observed) == ("failed", pytest.approx(0.03))
    assert "0.8000 to 0.7700 on 500 frames; 95% interval -" in finding.detail
