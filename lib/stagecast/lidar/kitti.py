"""The KITTI object layout: velodyne/, and for labels also label_2/ and calib/."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from stagecast.errors import DataError, choices
from stagecast.lidar.columns import FEATURES
from stagecast.lidar.readers import BinFrames
from stagecast.model.frames import Frame

CLASSES = ("car", "truck", "pedestrian", "cyclist")
KINDS = {"Car": 0, "Van": 0, "Truck": 1, "Pedestrian": 2, "Person_sitting": 2, "Person": 2, "Cyclist": 3}
IGNORED = ("DontCare", "Misc", "Tram")


class KittiFrames(BinFrames):
    """`format: kitti`: points, with boxes in the LiDAR's frame. KITTI has no velocities, so they are NaN.

    Args:
        path: The folder with `velodyne/`, or the one with `training/velodyne/`.
        columns, features, intensity_max, model_intensity_max: See `PointLayout`.

    Raises:
        DataError: If there are no point files, or when a frame is read whose files are missing or damaged.
    """

    label_names = CLASSES

    def __init__(
        self,
        path: Path,
        columns: Sequence[str] = FEATURES[:4],
        features: Sequence[str] = FEATURES,
        intensity_max: float = 1.0,
        model_intensity_max: float | None = None,
    ) -> None:
        self.root = path / "training" if (path / "training" / "velodyne").is_dir() else path
        super().__init__(self.root / "velodyne", columns, features, intensity_max, model_intensity_max)
        self._has_labels = (self.root / "label_2").is_dir()

    def frame(self, index: int) -> Frame:
        sample = super().frame(index)
        if self._has_labels:
            name = f"{self.files[index].stem}.txt"
            camera_to_lidar = read_camera_to_lidar(self.root / "calib" / name)
            sample["labels"] = read_labels(self.root / "label_2" / name, camera_to_lidar)
        return sample


def read_camera_to_lidar(path: Path) -> np.ndarray:
    """The 4x4 transform from the rectified camera frame, in which the labels are given."""
    entries = {words[0].rstrip(":"): (line, words[1:]) for line, words in _lines(path)}

    def matrix(columns: int, *names: str) -> np.ndarray:
        name = next((name for name in names if name in entries), None)
        if name is None:
            raise DataError(f"{path}: there is no {names[0]} line.")
        result = np.eye(4)
        result[:3, :columns] = _numbers(path, *entries[name], counts=(3 * columns,)).reshape(3, columns)
        return result

    rectification = matrix(3, "R0_rect", "R_rect")
    lidar_to_camera = matrix(4, "Tr_velo_to_cam", "Tr_velo_cam")
    return np.linalg.inv(rectification @ lidar_to_camera)


def read_labels(path: Path, camera_to_lidar: np.ndarray) -> dict[str, torch.Tensor]:
    boxes, classes = [], []
    for line, (kind, *words) in _lines(path):
        if kind in IGNORED:
            continue
        if kind not in KINDS:
            raise DataError(f"{path}, line {line}: unknown class '{kind}'. {choices(kind, [*KINDS, *IGNORED])}")
        height, width, length, x, y, z, rotation = _numbers(path, line, words, counts=(14, 15))[7:14]
        # The label is the bottom's centre, and the camera's y points down.
        center = camera_to_lidar @ [x, y - height / 2, z, 1]
        heading = camera_to_lidar @ [np.cos(rotation), 0, -np.sin(rotation), 0]
        boxes.append([*center[:3], length, width, height, np.arctan2(heading[1], heading[0]), np.nan, np.nan])
        classes.append(KINDS[kind])
    return {
        "boxes": torch.tensor(boxes, dtype=torch.float32).reshape(-1, 9),
        "classes": torch.tensor(classes, dtype=torch.int64),
    }


def _lines(path: Path) -> list[tuple[int, list[str]]]:
    """The number and the words of each line that is not empty."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise DataError(
            f"{path} is missing. Each frame of a labelled set needs a label and a calibration file."
        ) from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [(number, line.split()) for number, line in enumerate(text.splitlines(), start=1) if line.strip()]


def _numbers(path: Path, line: int, words: list[str], counts: tuple[int, ...]) -> np.ndarray:
    try:
        values = np.array(words, dtype=float)
    except ValueError as error:
        raise DataError(
            f"{path}, line {line}: {error}. Numbers have a decimal point, and spaces between them."
        ) from None
    if len(values) not in counts or not np.isfinite(values).all():
        raise DataError(
            f"{path}, line {line}: expected {counts[0]} finite numbers after the name, found: {' '.join(words)}"
        )
    return values
