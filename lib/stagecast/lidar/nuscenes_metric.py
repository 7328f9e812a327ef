"""nuScenes' official detection figures, mAP and NDS, with the filters of its devkit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stagecast.errors import ConfigError, DataError
from stagecast.lidar.detection_metric import ERRORS, DetectionMetric, with_velocity

OFFICIAL = "official"  # the entry of a frame's labels that the nuScenes reader adds for this metric
# Metres from the vehicle within which each class is scored.
CLASS_RANGES = {
    "car": 50,
    "truck": 50,
    "construction_vehicle": 50,
    "bus": 50,
    "trailer": 50,
    "barrier": 30,
    "motorcycle": 40,
    "bicycle": 40,
    "pedestrian": 40,
    "traffic_cone": 30,
}
CLASSES = tuple(CLASS_RANGES)
MOST_BOXES = 500
MAP_WEIGHT = 5  # in NDS, against 1 for each error
_CYCLES = ("motorcycle", "bicycle")
_UNSCORED_ERRORS = {"traffic_cone": ("orientation", "velocity", "attribute"), "barrier": ("velocity", "attribute")}

# A detector predicts no attribute. As in mmdetection3d, it gets the first of these at rest and the second when moving.
MOVING_SPEED = 0.2
_GUESSED_ATTRIBUTES = {
    **dict.fromkeys(("car", "truck", "construction_vehicle", "trailer"), ("vehicle.parked", "vehicle.moving")),
    **dict.fromkeys(_CYCLES, ("cycle.without_rider", "cycle.with_rider")),
    "bus": ("vehicle.stopped", "vehicle.moving"),
    "pedestrian": ("pedestrian.standing", "pedestrian.moving"),
}
_ATTRIBUTES = sorted({name for pair in _GUESSED_ATTRIBUTES.values() for name in pair})


class NuScenesMetric(DetectionMetric):
    """Boxes are scored along the world's axes, from the vehicle. A tenth column numbers their attributes."""

    errors = (*ERRORS, "attribute")
    scores_absent_classes = True

    def __init__(self, class_names: Sequence[str] = (), decode: Callable[[Any], Mapping[str, Any]] = dict) -> None:
        super().__init__(CLASSES, decode)
        self._model_classes = np.array([name.casefold() for name in class_names or CLASSES])
        if not np.isin(self._model_classes, CLASSES).any():
            raise ConfigError(f"task.args.official: none of the model's classes is among {', '.join(CLASSES)}.")

    def _add_decoded(self, predictions: Mapping[str, Any], labels: Mapping[str, Any]) -> None:
        if OFFICIAL not in labels:
            raise DataError("task.args.official needs the labels of `format: nuscenes`, and these frames have others.")
        count = len(predictions["scores"])
        if count > MOST_BOXES:
            raise DataError(f"a frame has {count} boxes, and the official metric takes {MOST_BOXES}. Keep fewer.")
        world = {name: np.asarray(value) for name, value in labels[OFFICIAL].items()}
        names = self._model_classes[np.asarray(predictions["labels"], int)]
        boxes = _moved(with_velocity(predictions["boxes"]), world["lidar_pose"])
        is_moving = np.hypot(*boxes[:, 7:9].T) > MOVING_SPEED
        guessed = [_guessed_attribute(name, moves) for name, moves in zip(names, is_moving, strict=True)]

        kept = _is_scored(boxes, names, world)
        found = {
            "boxes": _with_attributes(boxes, guessed)[kept],
            "scores": np.asarray(predictions["scores"])[kept],
            "labels": _numbered(names[kept]),
        }
        kept_truths = _is_scored(world["boxes"], world["names"], world)
        truths = _with_attributes(world["boxes"], world["attributes"].tolist())[kept_truths]
        super()._add_decoded(found, {"boxes": truths, "classes": _numbered(world["names"][kept_truths])})

    def values(self) -> dict[str, float]:
        values = super().values()
        scores = [max(1 - values[f"{name} error"], 0) for name in self.errors]
        nds = (MAP_WEIGHT * values["mAP"] + sum(scores)) / (MAP_WEIGHT + len(scores))
        return {"mAP": values["mAP"], "NDS": nds} | values

    def _pair_errors(self, boxes: np.ndarray, truths: np.ndarray, classes: np.ndarray) -> np.ndarray:
        errors = super()._pair_errors(boxes, truths, classes)
        column = ERRORS.index("orientation")
        turn = errors[:, column]
        # A barrier has no front.
        is_barrier = classes == CLASSES.index("barrier")
        either_way = np.minimum(turn, np.pi - turn)
        errors[:, column] = np.where(is_barrier, either_way, turn)
        attribute_gap = boxes[:, 9] - truths[:, 9]  # NaN where a box has none
        attribute_differs = np.abs(attribute_gap).clip(max=1)
        return np.column_stack([errors, attribute_differs])

    def _class_errors(self, label: int, rows: np.ndarray, truths: int) -> dict[str, float]:
        unscored = _UNSCORED_ERRORS.get(CLASSES[label], ())
        return {name: each for name, each in super()._class_errors(label, rows, truths).items() if name not in unscored}


def _guessed_attribute(name: str, is_moving: bool) -> str:
    at_rest, moving = _GUESSED_ATTRIBUTES.get(name, ("", ""))
    return moving if is_moving else at_rest


def _moved(boxes: np.ndarray, pose: np.ndarray) -> np.ndarray:
    centers = boxes[:, :3] @ pose[:3, :3].T + pose[:3, 3]
    in_plane = pose[:2, :2]
    directions = np.column_stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])])
    headings = directions @ in_plane.T
    yaws = np.arctan2(headings[:, 1], headings[:, 0])
    return np.column_stack([centers, boxes[:, 3:6], yaws, boxes[:, 7:9] @ in_plane.T])


def _is_scored(boxes: np.ndarray, names: np.ndarray, world: Mapping[str, np.ndarray]) -> np.ndarray:
    """Within its class's range, and not a cycle that stands in a rack."""
    distances = np.hypot(*boxes[:, :2].T)
    limits = np.array([CLASS_RANGES.get(name, 0) for name in names])
    is_near = distances < limits
    is_in_rack = np.zeros(len(boxes), bool)
    for pose, size in zip(world["rack_poses"], world["rack_sizes"], strict=True):
        along_rack = (boxes[:, :3] - pose[:3, 3]) @ pose[:3, :3]
        is_in_rack |= (np.abs(along_rack) <= size / 2).all(axis=1)
    is_cycle = np.array([name in _CYCLES for name in names], bool)
    is_parked = is_in_rack & is_cycle
    return is_near & ~is_parked


def _with_attributes(boxes: np.ndarray, attributes: Sequence[str]) -> np.ndarray:
    """Add a column with each attribute's number: NaN for none, and -1 for one that is never guessed."""
    numbers: dict[str, float] = {"": np.nan} | {name: number for number, name in enumerate(_ATTRIBUTES)}
    return np.column_stack([boxes, [numbers.get(name, -1) for name in attributes]])


def _numbered(names: np.ndarray) -> np.ndarray:
    return np.array([CLASSES.index(name) for name in names], int)
