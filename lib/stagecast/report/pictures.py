"""Bird's-eye pictures of boxes and of classified points."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from stagecast.report.templating import render
from stagecast.runtime.paths import ModelPaths, VariantPaths, frame_files
from stagecast.runtime.records import Plan
from stagecast.verify.tasks.box_matching import agree
from stagecast.verify.measurements import MOST_PICTURES, MOST_POINTS, Detections, Measurements, PointClasses, Role

UNITS = 10  # per metre, so that coordinates can be short integers
GREY, BLUE, ORANGE, RED = "#7d8a99", "#3f9bff", "#ffb347", "#ff2d2d"
CLASS_COLOURS = (BLUE, ORANGE, "#f48fe0", "#b9a2ff", "#fff176", "#5fd37a", "#8d7b68", "#4dd9e0", "#e8e8e8", "#a5b800")


class Stroke(NamedTuple):
    path: str  # SVG path data, with x to the right and y up
    colour: str
    width: float
    name: str = ""  # in the legend


@dataclass(frozen=True)
class Picture:
    caption: str
    left: int
    top: int
    size: int
    strokes: list[Stroke]

    @classmethod
    def around(cls, places: np.ndarray, caption: str, strokes: list[Stroke]) -> "Picture":
        corners = _scaled(np.vstack([places - 8, places + 8, [[-8, -8], [8, 8]]]))
        return cls(caption, *corners.min(axis=0), np.ptp(corners, axis=0).max(), strokes)  # type: ignore[call-arg]

    @property
    def view_box(self) -> str:
        return f"{self.left} {self.top} {self.size} {self.size}"


def svg_of(picture: Picture) -> str:
    return render("picture.svg", picture=picture)


def worst_frames(model: str, variant: VariantPaths, plan: Plan) -> list[Picture]:
    """Those on which the last backend that ran differs most from the reference."""
    checks = [each for each in Measurements.read(variant.pipeline_checks).checks if each.role is Role.BACKEND]
    checks = [each for each in checks if each.detections or each.point_classes]
    if not checks:
        return []
    check, samples = checks[-1], frame_files(ModelPaths(model).recorded("verify"))

    def points_of(frame: int) -> np.ndarray:
        return safetensors.numpy.load_file(samples[frame]).get("points", np.zeros((0, 2)))

    sides, pictures = f"{check.test} against {check.ref}", {}
    for frame, classes in check.point_classes.items():
        caption = f"{sides}: {classes.flip_count:,} labels differ"
        pictures[frame] = draw_classes(caption, points_of(frame), classes, dict(enumerate(plan.classes)))
    badness = agree(check.detections, plan.box_selection).frames
    for place in sorted(range(len(badness)), key=badness.__getitem__, reverse=True):
        frame, (unexplained, shift) = check.detection_frames[place], badness[place]
        if frame not in pictures and len(pictures) < MOST_PICTURES:
            caption = f"{sides}: {unexplained} boxes lost or gained, centres within {shift:.3f} m"
            pictures[frame] = draw_boxes(caption, points_of(frame), *check.detections[place])
    return list(pictures.values())


def draw_boxes(caption: str, points: np.ndarray, boxes: Detections, test: Detections | None = None) -> Picture:
    is_cloud = points.ndim == 2 and points.shape[1] >= 2
    xy = _finite(points[:: len(points) // MOST_POINTS + 1] if is_cloud else np.zeros((0, 2)))
    strokes = [
        Stroke(_dots(xy), GREY, 1),
        Stroke(_outlines(boxes.boxes), BLUE, 3 if test else 1.5, "reference" * bool(test)),
    ]
    strokes += [Stroke(_outlines(test.boxes), ORANGE, 1, "backend")] if test else []
    centers = np.array([box[:2] for side in filter(None, (boxes, test)) for box in side.boxes]).reshape(-1, 2)
    return Picture.around(centers if len(centers) else xy, caption, strokes)


def draw_classes(caption: str, points: np.ndarray, classes: PointClasses, names: Mapping[int, str]) -> Picture:
    shown, labels = points[:: classes.stride], np.array(classes.labels, int)
    present, counts = np.unique(labels[labels >= 0], return_counts=True)
    strokes = [Stroke(_dots(_finite(shown[labels < 0])), GREY, 1)]
    # The commonest class, usually the ground, lies below the others.
    for label in present[np.argsort(-counts)].tolist():
        colour = CLASS_COLOURS[label % len(CLASS_COLOURS)]
        strokes.append(Stroke(_dots(_finite(shown[labels == label])), colour, 2, str(names.get(label, label))))
    strokes += [Stroke(_dots(_finite(points[classes.flips])), RED, 7, "differs")] if classes.flips else []
    return Picture.around(_finite(shown[labels >= 0]), caption, strokes)


def _finite(points: np.ndarray) -> np.ndarray:
    return points[np.isfinite(points[:, :2]).all(axis=1), :2]


def _dots(xy: np.ndarray) -> str:
    return "".join(f"M{x} {y}h0" for x, y in _scaled(xy).tolist())


def _outlines(boxes: Sequence[Sequence[float]]) -> str:
    # From the centre to the front, which shows the heading, and then once around.
    shape = np.array([[0, 0], [1, 0], [1, 1], [-1, 1], [-1, -1], [1, -1], [1, 0]]) / 2
    paths = []
    for x, y, _, length, width, _, yaw, *_ in boxes:
        rotation = np.array([[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]])
        paths.append("M" + " ".join(f"{u} {v}" for u, v in _scaled(shape * [length, width] @ rotation + [x, y])))
    return "".join(paths)


def _scaled(xy: np.ndarray) -> np.ndarray:
    return (xy.clip(-1e6, 1e6) * [UNITS, -UNITS]).round().astype(int)
