"""The reader, the task and the metric together, against the devkit's whole evaluation of a generated dataset."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from stagecast.errors import ConfigError, DataError
from stagecast.lidar.detection import Detection3D
from stagecast.lidar.nuscenes import NuScenesFrames
from stagecast.lidar.nuscenes_metric import CLASSES, NuScenesMetric
from stagecast.lidar.nuscenes_splits import scenes_of
from stagecast.model.labels import Relabelled
from stagecast.model.samples import load_sample, save_sample
from stagecast.verify.evaluation import Scores, merge_scores
from stagecast.verify.measurements import Check, Role

VERSION = "v1.0-mini"
SCENES = ("scene-0103", "scene-0061", "scene-0916")
FRAMES = 4
VEHICLE, CYCLE = ["vehicle.moving", "vehicle.parked", "vehicle.stopped"], ["cycle.with_rider", "cycle.without_rider"]
PERSON = ["pedestrian.moving", "pedestrian.standing", "pedestrian.sitting_lying_down"]
RACK = "static_object.bicycle_rack"
# There is no trailer, which counts all the same.
CATEGORIES = {
    **{f"vehicle.{name}": VEHICLE for name in ("car", "truck", "construction", "bus.bendy", "emergency.police")},
    **{f"vehicle.{name}": CYCLE for name in ("bicycle", "motorcycle")},
    **{f"human.pedestrian.{name}": PERSON for name in ("adult", "construction_worker", "stroller")},
    **{name: [] for name in ("movable_object.barrier", "movable_object.trafficcone", RACK)},
}


def generate(root):
    """Tilted poses far from the origin, objects that move or stand, some with no point, and cycles in racks."""
    rng = np.random.default_rng(0)

    def pose(place):
        rotation = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * [0.04, 0.04, 3])
        return {"translation": list(map(float, place)), "rotation": rotation.as_quat(scalar_first=True).tolist()}

    def chain(prefix, number):
        before, token, after = (f"{prefix}-{i}" if 0 <= i < FRAMES else "" for i in range(number - 1, number + 2))
        return {"token": token, "prev": before, "next": after}

    def add_track(scene, category, start):
        name = f"object{len(tables['instance'])}"
        attributes = CATEGORIES[category]
        tables["instance"].append({"token": name, "category_token": category})
        step, size = (
            rng.normal(size=3) * rng.choice([0.01, 1]),
            rng.uniform(1, 4, 3) + [3, 6, 3] * np.array(category == RACK),
        )
        for i in range(FRAMES):
            row = chain(name, i) | pose(start + i * step) | {"instance_token": name, "sample_token": f"{scene}-{i}"}
            row |= {"size": size.tolist(), "num_lidar_pts": int(rng.integers(4)), "num_radar_pts": int(rng.integers(2))}
            row["attribute_tokens"] = [str(rng.choice(attributes))] if attributes and rng.random() < 0.9 else []
            tables["sample_annotation"].append(row | ({"prev": "", "next": ""} if rng.random() < 0.1 else {}))

    tables = {
        "sensor": [{"token": "top", "channel": "LIDAR_TOP", "modality": "lidar"}],
        "calibrated_sensor": [pose([1, 0, 1.8]) | {"token": "mount", "sensor_token": "top"}],
        "category": [{"token": name, "name": name} for name in CATEGORIES],
        "attribute": [{"token": name, "name": name} for name in VEHICLE + CYCLE + PERSON],
        "scene": [{"token": name, "name": name} for name in SCENES],
        "map": [{"token": "m", "filename": "points.bin", "log_tokens": []}],
        **{name: [] for name in ("visibility", "log", "ego_pose", "sample", "sample_data")},
        **{name: [] for name in ("instance", "sample_annotation")},
    }
    for number, scene in enumerate(SCENES):
        center = np.array([900 + 300 * number, 1500, 0])
        for i in range(FRAMES):
            links = chain(scene, i) | {"timestamp": 10**8 * number + 500_000 * i}
            tokens = {"sample_token": links["token"], "ego_pose_token": links["token"]}
            file = {"calibrated_sensor_token": "mount", "is_key_frame": True, "filename": "points.bin"}
            tables["sample"].append(links | {"scene_token": scene})
            tables["sample_data"].append(links | tokens | file)
            tables["ego_pose"].append(links | pose(center + np.array([3 * i, i, 0])))
        for category in [*CATEGORIES] * 6:
            start = center + rng.uniform(-1, 1, 3) * [45, 45, 1]
            add_track(scene, category, start)
            for parked in ("vehicle.bicycle", "vehicle.motorcycle", "vehicle.car") if category == RACK else ():
                add_track(scene, parked, start + rng.normal(size=3))
    (root / VERSION).mkdir()
    for name, rows in tables.items():
        (root / VERSION / f"{name}.json").write_text(json.dumps(rows))
    np.ones((3, 5), "f4").tofile(root / "points.bin")


def detect(labels, rng):
    """Most objects are found roughly, some twice. Many scores are equal, as in fp16."""
    found = rng.integers(len(labels["boxes"]), size=2 * len(labels["boxes"]))
    noise = rng.exponential(0.5, (len(found), 1))
    boxes = labels["boxes"][found].nan_to_num().numpy()
    boxes = boxes + rng.normal(size=boxes.shape) * noise * [1, 1, 1, 0, 0, 0, 1.5, 0.3, 0.3]
    boxes[:, 3:6] *= rng.uniform(0.8, 1.2, (len(found), 3))
    scores = np.exp(-noise[:, 0] - rng.random(len(found))).round(2).clip(0.01)
    return {
        "boxes": torch.tensor(boxes).float(),
        "scores": torch.tensor(scores).float(),
        "labels": labels["classes"][found],
    }


def submitted(dataset, token, predictions, classes):
    """Moved into the world by the devkit's own boxes."""
    from nuscenes.utils.data_classes import Box
    from pyquaternion import Quaternion

    rows = []
    for box, score, label in zip(*(predictions[key].tolist() for key in ("boxes", "scores", "labels")), strict=True):
        moved = Box(box[:3], [box[4], box[3], box[5]], Quaternion(axis=[0, 0, 1], angle=box[6]), velocity=(*box[7:], 0))
        for pose in (dataset.get("calibrated_sensor", "mount"), dataset.get("ego_pose", token)):
            moved.rotate(Quaternion(pose["rotation"]))
            moved.translate(np.array(pose["translation"]))
        name = classes[label].lower()
        is_moving = np.hypot(*moved.velocity[:2]) > 0.2
        at_rest = VEHICLE[2] if name == "bus" else VEHICLE[1]
        attribute = VEHICLE[0] if is_moving else at_rest
        if name in ("bicycle", "motorcycle", "pedestrian"):
            attribute = (PERSON if name == "pedestrian" else CYCLE)[0 if is_moving else 1]
        row = {"translation": moved.center, "size": moved.wlh, "rotation": moved.orientation.elements}
        row = {key: value.tolist() for key, value in (row | {"velocity": moved.velocity[:2]}).items()}
        names = {"sample_token": token, "detection_name": name, "attribute_name": attribute}
        rows.append(row | names | {"detection_score": score})
    return rows


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nuscenes")
    generate(folder)
    return folder


@pytest.mark.parametrize("classes", [CLASSES, ("Pedestrian", "bicycle", "car", "barrier")])
def test_map_and_nds_are_those_of_the_devkits_evaluation(root, tmp_path, classes):
    devkit = pytest.importorskip("nuscenes")
    from nuscenes.eval.common.config import config_factory
    from nuscenes.eval.detection.evaluate import DetectionEval

    dataset = devkit.NuScenes(VERSION, str(root), verbose=False)
    rng = np.random.default_rng(1)
    frames = Relabelled(NuScenesFrames(root, split="mini_val", sweeps=1), CLASSES, classes)
    tokens = [f"{scene}-{i}" for scene in SCENES[::2] for i in range(FRAMES)]
    task = Detection3D(SimpleNamespace(classes=classes), official=True)
    results = {}
    shards = []
    for token, frame in zip(tokens, frames, strict=True):
        save_sample(tmp_path / "frame.safetensors", frame)  # as the workflow keeps the frames that verify
        labels = load_sample(tmp_path / "frame.safetensors")["labels"]
        predictions = detect(labels, rng)
        results[token] = submitted(dataset, token, predictions, classes)
        sides = [task.metric(predictions, labels) for _ in range(2)]
        for side in sides:
            side.add(predictions, labels)
        shards.append([Scores(Check(subject="", role=Role.BACKEND, ref="", test="", frames=1), sides)])
    drop = merge_scores(shards).checks[0].metric

    (tmp_path / "results.json").write_text(json.dumps({"meta": {}, "results": results}))
    config = config_factory("detection_cvpr_2019")
    theirs, _ = DetectionEval(dataset, config, tmp_path / "results.json", "mini_val", tmp_path, False).evaluate()
    expected = {"mAP": theirs.mean_ap, "NDS": theirs.nd_score}
    expected |= {f"AP {name}": value for name, value in theirs.mean_dist_aps.items()}
    names = {"trans": "translation", "orient": "orientation", "vel": "velocity", "attr": "attribute", "scale": "scale"}
    expected |= {f"{names[key[:-4]]} error": value for key, value in theirs.tp_errors.items()}
    assert {name: drop.reference[name] for name in expected} == pytest.approx(expected, abs=2e-7)
    assert 0.1 < theirs.mean_ap < 0.9
    assert shards[0][0].sides[0].scorer()(np.ones(len(tokens))) == pytest.approx(theirs.mean_ap, abs=2e-7)


def test_the_splits_are_the_devkits(tmp_path):
    splits = pytest.importorskip("nuscenes.utils.splits").create_splits_scenes()
    versions = {"trainval": ("train", "val"), "mini": ("mini_train", "mini_val"), "test": ("test",)}
    for version, parts in versions.items():
        present = [scene for part in parts for scene in splits[part]]
        for part in parts:
            assert scenes_of(part, tmp_path / f"v1.0-{version}", present) == set(splits[part])


def test_a_split_is_named_or_listed_and_a_wrong_one_is_refused(root):
    (root / VERSION / "splits.json").write_text(json.dumps({"night": SCENES[:2]}))
    for split, scenes in (("mini_train", SCENES[1:2]), ("night", SCENES[:2]), ([SCENES[2]], SCENES[2:])):
        assert set(NuScenesFrames(root, split=split).scenes) == set(scenes)
    problems = {"val": "a part of v1.0-trainval", "nihgt": "Did you mean 'night'", ("x",): "lacks 1 of its 1 scenes"}
    for split, problem in (problems | {(): "has no key frame"}).items():
        with pytest.raises(DataError, match=problem):
            NuScenesFrames(root, split=split)


def test_what_cannot_be_scored_officially_is_refused_and_an_empty_frame_is_not(root):
    labels = NuScenesFrames(root)[0]["labels"]
    nothing = {"boxes": torch.zeros(0, 7), "scores": torch.zeros(0), "labels": torch.zeros(0).long()}
    metric = NuScenesMetric()
    metric.add(nothing, labels)
    assert (metric.values()["mAP"], metric.values()["NDS"]) == (0, 0)
    with pytest.raises(DataError, match="needs the labels of `format: nuscenes`"):
        metric.add(nothing, {"boxes": labels["boxes"], "classes": labels["classes"]})
    with pytest.raises(DataError, match="501 boxes"):
        metric.add({"scores": torch.zeros(501)}, labels)
    with pytest.raises(ConfigError, match="none of the model's classes"):
        NuScenesMetric(["cyclist"])
