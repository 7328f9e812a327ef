"""Bird's-eye pictures of the frames on which two backends' boxes differ most."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from stagecast.artifacts.paths import ModelPaths, VariantPaths, frame_files
from stagecast.stages import BoxSelection
from stagecast.verify.agreement import agree
from stagecast.verify.measurements import Detections, Measurements, Role

MOST_PICTURES, MOST_POINTS = 2, 5000
UNITS = 10  # per metre, so that coordinates can be short integers


@dataclass(frozen=True)
class Picture:
    """SVG path data, with x to the right and y up."""

    caption: str
    view_box: str
    points: str
    reference: str
    test: str


def worst_frames(model: str, variant: VariantPaths, selection: BoxSelection) -> list[Picture]:
    checks = [
        each
        for each in Measurements.read(variant.pipeline_checks).checks
        if each.role is Role.BACKEND and each.detections
    ]
    if not checks:
        return []
    check, samples = checks[-1], frame_files(ModelPaths(model).recorded("verify"))
    badness = agree(check.detections, selection).frames
    pictures: dict[int, Picture] = {}
    for place in sorted(range(len(badness)), key=badness.__getitem__, reverse=True):
        frame, (reference, test), (unexplained, shift) = (
            check.detection_frames[place],
            check.detections[place],
            badness[place],
        )
        if frame not in pictures and len(pictures) < MOST_PICTURES:
            points = safetensors.numpy.load_file(samples[frame]).get("points", np.zeros((0, 2)))
            caption = (
                f"{check.test} against {check.ref}: {unexplained} boxes lost or gained, centres within {shift:.3f} m"
            )
            pictures[frame] = _draw(caption, points, reference, test)
    return list(pictures.values())


def _draw(caption: str, points: np.ndarray, reference: Detections, test: Detections) -> Picture:
    xy = (
        points[:: len(points) // MOST_POINTS + 1, :2] if points.ndim == 2 and points.shape[1] >= 2 else np.zeros((0, 2))
    )
    xy = xy[np.isfinite(xy).all(axis=1)]
    centers = np.array([box[:2] for box in (*reference.boxes, *test.boxes)]).reshape(-1, 2)
    corners = _scaled(np.vstack([centers - 8, centers + 8, [[-8, -8], [8, 8]]]))
    (left, top), size = corners.min(axis=0), np.ptp(corners, axis=0).max()
    dots = "".join(f"M{x} {y}h0" for x, y in _scaled(xy))
    return Picture(caption, f"{left} {top} {size} {size}", dots, _outlines(reference.boxes), _outlines(test.boxes))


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
