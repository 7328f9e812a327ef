"""The tasks: what each takes for agreement, its metric against outside code, and a user's own."""

import contextlib
import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from stagecast import BoxSelection
from stagecast.errors import ConfigError, DataError
from stagecast.lidar.detection import Detection3D
from stagecast.lidar.kitti import KittiFrames
from stagecast.lidar.segmentation import PointSegmentation
from stagecast.model.config import Source, Verification
from stagecast.model.samples import open_source
from stagecast.report.templating import render
from stagecast.verify.gates import Gates
from stagecast.verify.tasks.classification import Classification
from stagecast.verify.tasks.coco_metric import CocoMetric
from stagecast.verify.tasks.detection2d import Detection2D
from stagecast.verify.tasks.image_segmentation import ImageSegmentation
from tests.support import assert_good, code_blocks, compared

IMAGE = {"image": torch.rand(1, 3, 24, 32)}


def failed(task, reference, test):
    findings = Gates(Verification(tolerance=1e9), "fp16").judge(compared([reference], [test], task=task))
    return {finding.name for finding in findings if finding.status == "failed"}


def random_boxes(generator, count):
    corners = generator.uniform(0, 100, (count, 2))
    return np.hstack([corners, corners + generator.uniform(10, 40, (count, 2))])


@pytest.mark.parametrize("seed", range(3))
def test_2d_detection_scores_as_pycocotools_does(seed):
    generator = np.random.default_rng(seed)
    metric = CocoMetric()
    truths = []
    found = []

    def as_rows(frame, boxes, classes):
        sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
        return [{"image_id": frame, "bbox": box, "category_id": int(c)} for box, c in zip(sized, classes, strict=True)]

    for frame in range(10):
        boxes = random_boxes(generator, frame)
        classes = generator.integers(3, size=frame)
        guesses = np.vstack([boxes + generator.normal(0, 1.5, boxes.shape), random_boxes(generator, 3)])
        labels = np.append(classes, [0, 1, 2])
        scores = generator.random(frame + 3)
        metric.add({"boxes": guesses, "scores": scores, "labels": labels}, {"boxes": boxes, "classes": classes})
        truths += as_rows(frame, boxes, classes)
        found += [row | {"score": score} for row, score in zip(as_rows(frame, guesses, labels), scores, strict=True)]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        annotations = [row | {"id": n + 1, "iscrowd": 0, "area": 1} for n, row in enumerate(truths)]
        coco.dataset = {"info": {}, "annotations": annotations}
        coco.dataset |= {"images": [{"id": n} for n in range(10)], "categories": [{"id": n} for n in range(3)]}
        coco.createIndex()
        theirs = COCOeval(coco, coco.loadRes(found), "bbox")
        theirs.evaluate()
        theirs.accumulate()
        theirs.summarize()
    assert 0.1 < metric.values()["mAP"] == pytest.approx(theirs.stats[0], abs=1e-9)


@pytest.mark.parametrize("unit", [1 / 640, 1])
def test_2d_boxes_are_matched_in_any_order_and_unit(unit):
    boxes = torch.tensor([[10.0, 10, 110, 60], [300, 200, 340, 300]]) * unit
    reference = {"boxes": boxes, "scores": torch.tensor([0.9, 0.8]), "labels": torch.tensor([0, 1])}
    assert Detection2D.recognizes({}, reference)
    assert failed(Detection2D(), reference, {name: each.flip(0) for name, each in reference.items()}) == set()
    assert failed(Detection2D(), reference, reference | {"boxes": boxes + 6 * unit}) == {"boxes.center"}
    assert failed(Detection2D(), reference, {name: each[:1] for name, each in reference.items()}) == {"boxes.lost"}
    assert render("picture.svg", picture=Detection2D().draw(IMAGE, reference, reference)).count("Z") >= 4


@pytest.mark.parametrize(
    ("kind", "box"), [(Detection2D, [10.0, 10, 110, 60]), (Detection3D, [10.0, 10, 0, 4, 2, 1.5, 0])]
)
def test_a_detector_may_have_other_names_for_its_predictions(kind, box):
    boxes = torch.tensor([box, box]) * torch.tensor([[1], [3]])
    reference = {"bboxes": boxes, "scores": torch.tensor([0.9, 0.8]), "classes": torch.tensor([0, 1])}
    task = kind(names={"boxes": "bboxes", "labels": "classes"})
    assert failed(task, reference, {name: each.flip(0) for name, each in reference.items()}) == set()
    assert failed(task, reference, {name: each[:1] for name, each in reference.items()}) == {"boxes.lost"}
    labels = {"boxes": boxes, "classes": reference["classes"]}
    metric = task.metric(reference, labels)
    metric.add(reference, labels)
    assert metric.values()["mAP"] == pytest.approx(1)
    assert "It gives bboxes, scores, classes" in kind().match({}, reference, reference).faults["boxes"]
    with pytest.raises(ConfigError, match="Did you mean 'boxes'"):
        kind(names={"box": "bboxes"})


def test_a_detector_that_fails_without_a_task_is_told_to_name_one(project):
    report = project.use("OtherNames", "same_rows", verification={"tolerance": 1e-9}).deploy()
    assert "For a detector, set `task`" in report.failures[-1]


def test_the_labels_of_points_get_a_picture_of_their_own():
    task = PointSegmentation()
    sample = {"points": torch.randn(6, 4)}
    predicted = task.draw(sample, {"labels": torch.zeros(6, dtype=torch.long)})
    pictures = task.with_labels(predicted, sample, torch.tensor([1, 1, 1, 2, 2, -1]))
    assert [[stroke.name for stroke in each.strokes if stroke.name] for each in pictures] == [["0"], ["1", "2"]]


def test_a_classifier_may_break_a_tie_but_not_change_its_mind():
    task = Classification()
    logits = torch.tensor([[2.0, 1.99, 0.0]])
    assert failed(task, {"logits": logits}, {"logits": logits[:, [1, 0, 2]]}) == set()
    assert failed(task, {"logits": logits}, {"logits": logits.flip(1)}) == {"top-1 labels", "probabilities.score"}
    metric = task.metric({"logits": logits}, 0)
    for label in (0, 0, 0, 2):
        metric.add({"logits": logits}, label)
    assert metric.values() == {"accuracy": 0.75}
    assert task.draw(IMAGE, {"logits": logits}).caption == "0 47.1%"
    assert task.with_labels(task.draw(IMAGE, {"logits": logits}), IMAGE, 2)[0].texts[-1].words == "label: 2"


def test_image_segmentation_holds_each_class_and_scores_at_the_labels_size():
    task = ImageSegmentation()
    logits = torch.zeros(1, 3, 100, 100)
    logits[:, 0], logits[:, 1, :50], logits[:, 2, 90:95, 90:95] = 1, 2, 3
    without_the_small_class = logits.index_fill(1, torch.tensor(2), 0)
    assert failed(task, {"out": logits}, {"out": without_the_small_class}) == {"top-1 labels by class"}
    truth = torch.zeros(200, 200, dtype=torch.uint8)
    truth[:100], truth[170:] = 1, 255
    metric = task.metric({"out": logits}, truth)
    metric.add({"out": logits}, truth)
    assert metric.values()["mIoU"] == 1
    assert task.draw(IMAGE, {"out": logits}, {"out": without_the_small_class}).caption == "25 labels differ"
    _, labelled = task.with_labels(task.draw(IMAGE, {"out": logits}), IMAGE, truth)
    assert [stroke.name for stroke in labelled.strokes] == ["1", "0"]


def test_the_manuals_own_task_is_gated_and_its_gate_can_be_set(project):
    project.write("depth.py", code_blocks("docs/tasks.md", "python")[0])
    report = project.use("Depth", "same_rows", task={"target": "depth:DepthTask"}).deploy()
    assert_good(report)
    assert "depth.metres" in [finding.name for finding in report.checks[-1].findings]
    project.edit(verification={"agreement": {"metres": 1e-9}})
    assert "depth.metres" in project.deploy().failures[0]
    project.edit(verification={"agreement": {"meters": 1}})
    with pytest.raises(Exception, match=r"verification.agreement.meters: unknown key. Did you mean 'metres'"):
        project.deploy()


def test_labels_meet_a_models_classes_by_name(real_data):
    source = Source(format="kitti", path=str(real_data / "kitti"))
    classes = ["Pedestrian", "cyclist", "car"]
    stored = KittiFrames(real_data / "kitti")
    matched = open_source(source, Path(), classes)
    for index in range(8):
        names = [stored.label_names[label] for label in stored[index]["labels"]["classes"]]
        labels = matched[index]["labels"]
        assert [classes[label].lower() for label in labels["classes"]] == [name for name in names if name != "truck"]
        assert len(labels["boxes"]) == len(labels["classes"])
    assert matched.left_out == ["truck"]


def test_a_model_that_numbers_its_classes_otherwise_scores_the_same_and_one_with_other_names_is_not_scored(project):
    def deploy_with(classes):
        data = {"target": "tests.nets:NamedRows"}
        return project.use("Renumbered", args={"classes": classes}, data=data).deploy()

    assert deploy_with(["c", "a", "b"]).checks[-2].metric.reference["mIoU"] == 1
    assert "the model's classes lack a, b, c, so such labels are not scored" in deploy_with(["x", "y", "z"]).notes
    with pytest.raises(DataError, match="no label is named as one of the model's classes"):
        project.make("evaluate")


def test_a_2d_box_of_no_area_is_matched_like_any_other():
    boxes = torch.tensor([[10.0, 10, 10, 60], [300, 200, 300, 200]])
    reference = {"boxes": boxes, "scores": torch.tensor([0.9, 0.8]), "labels": torch.tensor([0, 0])}
    assert failed(Detection2D(), reference, reference | {"boxes": boxes + 0.1}) == set()
    assert failed(Detection2D(), reference, reference | {"boxes": boxes + 30}) == {"boxes.lost", "boxes.gained"}


@pytest.mark.parametrize(("two_stage", "moved", "holds"), [(False, 1, False), (True, 1, True), (True, 4, False)])
def test_only_a_two_stage_detector_may_have_a_few_boxes_from_rival_proposals(two_stage, moved, holds):
    corners = 30.0 * torch.cartesian_prod(torch.arange(8), torch.arange(5))
    boxes = torch.cat([corners, corners + 20], dim=1)
    reference = {"boxes": boxes, "scores": torch.linspace(0.9, 0.5, 40), "labels": torch.zeros(40, dtype=int)}
    shifted = boxes + 3 * (torch.arange(40) < moved)[:, None]
    task = Detection2D(SimpleNamespace(box_selection=BoxSelection(two_stage=two_stage)))
    assert failed(task, reference, reference | {"boxes": shifted}) == (set() if holds else {"boxes.center"})
