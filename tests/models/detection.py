"""What the detectors' tests share."""

import torch

from stagecast.lidar.detection import Detection3D
from stagecast.model.building import build_model
from stagecast.model.project import read_project
from tests.support import ROOT

VEHICLE_CLASSES = 2  # car and truck come first


def shipped_model(name):
    config = read_project(ROOT, {"select": name}).models[name]
    weights = ROOT / config.checkpoint.path
    assert weights.stat().st_size < 1.5 * 2**20
    return build_model(config.model, ROOT, weights)


@torch.no_grad()
def vehicle_recall_and_precision(model, scenes):
    """Best first, each detection claims the nearest vehicle within 1 m that is still free."""
    hits = truths = detections = 0
    for scene in scenes:
        found = model(scene["points"])
        free = scene["labels"]["boxes"][scene["labels"]["classes"] < VEHICLE_CLASSES, :2]
        truths += len(free)
        for center in found["boxes"][found["labels"] < VEHICLE_CLASSES, :2]:
            detections += 1
            distances = (free - center).norm(dim=1)
            if len(free) and distances.min() <= 1:
                hits += 1
                free = free[torch.arange(len(free)) != distances.argmin()]
    return hits / truths, hits / detections


@torch.no_grad()
def assert_same_boxes(model, points, actual):
    task = Detection3D(model)
    result = task.agreement([task.match({}, model(points), actual).kept])
    assert (result.lost, result.gained) == (0, 0)
    assert result.ties <= 4
    assert max(shifts.max(initial=0) for shifts in result.shifts.values()) < 0.1
