"""nuScenes and T4 tables: each key frame with its earlier sweeps, moved into its frame through the ego poses."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from stagecast.errors import DataError, choices
from stagecast.lidar.readers import FEATURES, BinFrames

CLASSES = (
    "car",
    "truck",
    "construction_vehicle",
    "bus",
    "trailer",
    "barrier",
    "motorcycle",
    "bicycle",
    "pedestrian",
    "traffic_cone",
)
_SYNONYMS = {"construction": "construction_vehicle", "trafficcone": "traffic_cone"}
_NOT_SCORED = {"wheelchair", "stroller", "personal_mobility"}
OWN_VEHICLE = 1.0  # returns within this many metres, in both x and y, are dropped
LONGEST_TRACK_GAP = 1.5  # seconds between two labels from which a velocity is still taken
Row = dict[str, Any]


class NuScenesFrames(Sequence[dict[str, Any]]):
    """`version` is the tables' folder, if there are several. T4's is `annotation`."""

    def __init__(
        self,
        path: Path,
        version: str | None = None,
        sweeps: int = 10,
        classes: Sequence[str] = CLASSES,
        channel: str | None = None,
        columns: Sequence[str] = ("x", "y", "z", "intensity", "ring"),
        features: Sequence[str] = FEATURES,
        intensity_max: float = 255,
    ) -> None:
        versions = [each.parent.name for each in path.glob("*/sample_data.json")]
        version = version or (versions[0] if len(versions) == 1 else None)
        if version not in versions:
            raise DataError(
                f"data.args.version: name the folder of {path} that has the tables. {choices(version, versions)}"
            )
        if list(features[:3]) != ["x", "y", "z"]:
            raise DataError("data.features must start with x, y, z for sweeps to be moved.")
        self._root, self._folder, self._sweeps, self.label_names = path, path / str(version), sweeps, list(classes)
        self._features, self._options = list(features), (columns, features, intensity_max)
        self._table = cache(self._read_table)

        by_channel = defaultdict(list)
        for row in self._table("sample_data").values():
            sensor = self._row("sensor", self._row("calibrated_sensor", row["calibrated_sensor_token"])["sensor_token"])
            if row["is_key_frame"] and sensor["modality"] == "lidar":
                by_channel[sensor["channel"]].append(row)
        channel = channel or (next(iter(by_channel)) if len(by_channel) == 1 else None)
        if channel not in by_channel:
            raise DataError(f"data.args.channel: name the LiDAR. {choices(channel, by_channel)}")
        self._key_frames = sorted(by_channel[channel], key=lambda row: row["timestamp"])
        self._labels = defaultdict(list)
        for row in self._table("sample_annotation").values():
            self._labels[row["sample_token"]].append(row)

    def __len__(self) -> int:
        return len(self._key_frames)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        key = row = self._key_frames[index]
        from_world, clouds = np.linalg.inv(self._to_world(key)), []
        for _ in range(self._sweeps):
            points = BinFrames(self._root / row["filename"], *self._options)[0]["points"].numpy()
            points = points[np.abs(points[:, :2]).max(axis=1) >= OWN_VEHICLE]
            motion = from_world @ self._to_world(row)
            points[:, :3] = points[:, :3] @ motion[:3, :3].T + motion[:3, 3]
            if "time" in self._features:
                points[:, self._features.index("time")] = (key["timestamp"] - row["timestamp"]) / 1e6
            clouds.append(points)
            if not row["prev"]:
                break
            row = self._row("sample_data", row["prev"])
        sample: dict[str, Any] = {"points": torch.from_numpy(np.concatenate(clouds))}
        return sample | ({"labels": self._boxes(key["sample_token"], from_world)} if self._labels else {})

    def _boxes(self, sample_token: str, from_world: np.ndarray) -> dict[str, torch.Tensor]:
        boxes, classes = [], []
        for label in self._labels.get(sample_token, ()):
            parts = self._row("category", self._row("instance", label["instance_token"])["category_token"])[
                "name"
            ].split(".")
            known = [name for part in parts if (name := _SYNONYMS.get(part, part)) in self.label_names]
            if not known or parts[-1] in _NOT_SCORED or not label["num_lidar_pts"] + label.get("num_radar_pts", 0):
                continue
            pose, (width, length, height) = from_world @ _pose(label), label["size"]
            velocity = from_world[:2, :3] @ self._velocity(label)
            boxes.append([*pose[:3, 3], length, width, height, np.arctan2(pose[1, 0], pose[0, 0]), *velocity])
            classes.append(self.label_names.index(known[0]))
        return {
            "boxes": torch.tensor(boxes, dtype=torch.float32).reshape(-1, 9),
            "classes": torch.tensor(classes, dtype=torch.int64),
        }

    def _velocity(self, label: Row) -> np.ndarray:
        ends = [self._row("sample_annotation", label[side]) if label[side] else label for side in ("prev", "next")]
        first, last = (self._row("sample", end["sample_token"])["timestamp"] for end in ends)
        seconds, gaps = (last - first) / 1e6, bool(label["prev"]) + bool(label["next"])
        is_tracked = 0 < seconds <= gaps * LONGEST_TRACK_GAP
        return np.subtract(ends[1]["translation"], ends[0]["translation"]) / (seconds if is_tracked else np.nan)

    def _to_world(self, row: Row) -> np.ndarray:
        vehicle, mount = (self._row(table, row[f"{table}_token"]) for table in ("ego_pose", "calibrated_sensor"))
        return _pose(vehicle) @ _pose(mount)

    def _row(self, table: str, token: str) -> Row:
        if token not in self._table(table):
            raise DataError(f"{self._folder / table}.json has no row with the token '{token}', which another names.")
        return self._table(table)[token]

    def _read_table(self, name: str) -> dict[str, Row]:
        try:
            return {row["token"]: row for row in json.loads((self._folder / f"{name}.json").read_bytes())}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(f"{self._folder / name}.json is not a table: {error}") from error


def _pose(row: Row) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = (
        Rotation.from_quat(row["rotation"], scalar_first=True).as_matrix(),
        row["translation"],
    )
    return matrix
