"""Bird's-eye pictures of boxes and of classified points."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stagecast.verify.picture import BLUE, GREY, ORANGE, RED, Picture, Stroke, class_colour

UNITS = 10  # per metre, so that coordinates can be short integers
MARGIN = 8  # metres
MOST_POINTS = 8000


def points_of(sample: Mapping[str, Any]) -> np.ndarray:
    points = np.asarray(sample.get("points", ()))
    return points if points.ndim == 2 and points.shape[1] >= 2 else np.zeros((0, 2))


def draw_boxes(points: np.ndarray, boxes: np.ndarray, test: np.ndarray | None = None) -> Picture:
    xy = _finite(thinned(points))
    strokes = [Stroke(path=_dots(xy), colour=GREY)]
    if test is None:
        strokes.append(Stroke(path=_outlines(boxes), colour=BLUE, width=1.5))
    else:
        strokes.append(Stroke(path=_outlines(boxes), colour=BLUE, width=3, name="reference"))
        strokes.append(Stroke(path=_outlines(test), colour=ORANGE, name="backend"))
        boxes = np.vstack([boxes, test])
    return _around(boxes[:, :2] if len(boxes) else xy, strokes)


def draw_classes(points: np.ndarray, labels: np.ndarray, differs: np.ndarray, name_of: Callable[[int], Any]) -> Picture:
    shown = thinned(points)
    labels = thinned(labels)
    present, counts = np.unique(labels[labels >= 0], return_counts=True)
    strokes = [Stroke(path=_dots(_finite(shown[labels < 0])), colour=GREY)]
    # The commonest class, usually the ground, lies below the others.
    for label in present[np.argsort(-counts)].tolist():
        path = _dots(_finite(shown[labels == label]))
        strokes.append(Stroke(path=path, colour=class_colour(label), width=2, name=str(name_of(label))))
    if differs.any():
        strokes.append(Stroke(path=_dots(_finite(thinned(points[differs]))), colour=RED, width=7, name="differs"))
    return _around(_finite(shown[labels >= 0]), strokes)


def _around(places: np.ndarray, strokes: list[Stroke]) -> Picture:
    """A square picture that shows these places and the sensor."""
    with_sensor = np.vstack([places, [0, 0]])
    corners = _scaled(np.vstack([with_sensor - MARGIN, with_sensor + MARGIN]))
    left, top = corners.min(axis=0).tolist()
    size = int(np.ptp(corners, axis=0).max())
    return Picture(left=left, top=top, width=size, height=size, strokes=strokes)


def thinned(rows: np.ndarray) -> np.ndarray:
    """Every nth row, so that at most MOST_POINTS are left."""
    return rows[:: len(rows) // MOST_POINTS + 1]


def _finite(points: np.ndarray) -> np.ndarray:
    return points[np.isfinite(points[:, :2]).all(axis=1), :2]


def _dots(xy: np.ndarray) -> str:
    return "".join(f"M{x} {y}h0" for x, y in _scaled(xy).tolist())


def _outlines(boxes: np.ndarray) -> str:
    # From the centre to the front, which shows the heading, and then once around.
    shape = np.array([[0, 0], [1, 0], [1, 1], [-1, 1], [-1, -1], [1, -1], [1, 0]]) / 2
    paths = []
    for x, y, _, length, width, _, yaw, *_ in boxes:
        rotation = np.array([[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]])
        corners = _scaled(shape * [length, width] @ rotation + [x, y])
        paths.append("M" + " ".join(f"{u} {v}" for u, v in corners))
    return "".join(paths)


def _scaled(xy: np.ndarray) -> np.ndarray:
    return (xy.clip(-1e6, 1e6) * [UNITS, -UNITS]).round().astype(int)
