"""3D detection as a task. A box is x, y, z, length, width, height, yaw, and optionally vx, vy."""

from collections.abc import Mapping

import numpy as np

from stagecast.lidar import pictures
from stagecast.lidar.detection_metric import DetectionMetric, smallest_turn
from stagecast.lidar.nuscenes_metric import NuScenesMetric
from stagecast.verify.measurements import Gate
from stagecast.verify.picture import Picture
from stagecast.verify.task import Predictions
from stagecast.verify.tasks.detection import BOX_GATES, Detection


class Detection3D(Detection):
    """`task: detection3d`, scored by nuScenes' mAP.

    Args:
        model: Its `classes` name the labels, and its `box_selection` says which differences are ties. It may have
            neither.
        official: Score with the filters of nuScenes' devkit, and add NDS.
        names: The model's own names for any of `boxes`, `scores` and `labels`.

    Raises:
        ConfigError: When frames are scored with `official`, if the model has none of nuScenes' classes.
        DataError: Likewise, if the frames are not from `format: nuscenes`, or one has more than 500 boxes.
    """

    widths = (7, 9)
    match_distance = 0.5  # metres
    gates = (
        *BOX_GATES,
        Gate(name="heading", limit=0.1, quantized_limit=0.25),
        Gate(name="velocity", limit=0.25, quantized_limit=1.5),
    )
    # A network that cannot tell a heading gives a sine and a cosine near 0, and rounding turns those anywhere.
    quantiles = {"heading": 0.95}

    def __init__(self, model: object = None, official: bool = False, names: Mapping[str, str] | None = None) -> None:
        super().__init__(model, names)
        self._is_official = official

    def distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        gaps = first[:, None, :2] - second[None, :, :2]
        return np.linalg.norm(gaps, axis=2)

    def shifts(self, first: np.ndarray, second: np.ndarray) -> dict[str, np.ndarray]:
        """`center` is in metres, `size` a share of the reference's, `heading` in radians, and `velocity` in m/s."""
        gap = second - first
        sizes = np.abs(first[:, 3:6]).clip(min=1e-3)
        size_shares = np.abs(gap[:, 3:6]) / sizes
        return {
            "center": np.linalg.norm(gap[:, :3], axis=1),
            "size": size_shares.max(axis=1),
            "heading": smallest_turn(gap[:, 6]),
            "velocity": np.linalg.norm(gap[:, 7:], axis=1),
        }

    def box_metric(self) -> DetectionMetric:
        metric = NuScenesMetric if self._is_official else DetectionMetric
        return metric(self.classes, self.decode)

    def draw_boxes(self, sample: Predictions, boxes: np.ndarray, test: np.ndarray | None) -> Picture:
        return pictures.draw_boxes(pictures.points_of(sample), boxes, test)
