"""nuScenes and T4 tables: each key frame with its earlier sweeps, moved into its frame through the ego poses."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from stagecast.errors import DataError, choices
from stagecast.lidar.cameras import Camera, camera_entries
from stagecast.lidar.columns import FEATURES
from stagecast.lidar.nuscenes_metric import CLASSES, OFFICIAL
from stagecast.lidar.nuscenes_splits import scenes_of
from stagecast.lidar.readers import BinFrames
from stagecast.lidar.sweeps import Accumulation, Sweep, pose_matrix
from stagecast.model.frames import Frame, FrameFiles
from stagecast.model.images import open_image

_SYNONYMS = {"construction": "construction_vehicle", "trafficcone": "traffic_cone"}
_NOT_SCORED = {"wheelchair", "stroller", "personal_mobility"}
_RACK = "static_object.bicycle_rack"
SWEEPS = 10
OWN_VEHICLE = 1.0  # returns within this many metres, in both x and y, are dropped
LONGEST_TRACK_GAP = 1.5  # seconds between two labels from which a velocity is still taken
Row = dict[str, Any]


class NuScenesFrames(FrameFiles):
    """`format: nuscenes`: the key frames of a nuScenes or T4 dataset, in the order of time.

    Args:
        path: The dataset's root.
        version: The tables' folder, if there are several. T4's is `annotation`.
        sweeps: How many point clouds make a frame. A scene's first frames have fewer.
        classes: A label counts if a part of its category's dotted name is among these.
        channel: The LiDAR, if there are several.
        columns, features, intensity_max, model_intensity_max: See `PointLayout`.
        cameras: The channels whose images a frame gets. Key frames that lack one are left out.
        own_vehicle: Returns within this many metres, in both x and y, are dropped.
        split: An official split, one in the tables' `splits.json`, or a list of scene names. By default every scene.
        keep_key_frame_whole: Apply `own_vehicle` only to the earlier sweeps.
        pad_empty_sweeps: Give a frame without earlier sweeps copies of itself in their place.

    Raises:
        DataError: If the dataset lacks what an argument names, or if a table or a file is damaged.
    """

    def __init__(
        self,
        path: Path,
        version: str | None = None,
        sweeps: int = SWEEPS,
        classes: Sequence[str] = CLASSES,
        channel: str | None = None,
        columns: Sequence[str] = ("x", "y", "z", "intensity", "ring"),
        features: Sequence[str] = FEATURES,
        intensity_max: float = 255,
        model_intensity_max: float | None = None,
        cameras: Sequence[str] = (),
        own_vehicle: float = OWN_VEHICLE,
        split: str | Sequence[str] | None = None,
        keep_key_frame_whole: bool = False,
        pad_empty_sweeps: bool = False,
    ) -> None:
        versions = [each.parent.name for each in path.glob("*/sample_data.json")]
        version = version or _only(versions)
        if version not in versions:
            raise DataError(
                f"data.args.version: name the folder of {path} that has the tables. {choices(version, versions)}"
            )
        self._root = path
        self._folder = path / str(version)
        self.label_names = list(classes)
        self._accumulation = Accumulation(sweeps, features, own_vehicle, keep_key_frame_whole, pad_empty_sweeps)
        self._options = (columns, features, intensity_max, model_intensity_max)
        self._table = cache(self._read_table)

        lidars = self._key_rows("lidar")
        channel = channel or _only(lidars)
        if channel not in lidars:
            raise DataError(f"data.args.channel: name the LiDAR. {choices(channel, lidars)}")
        key_frames = sorted(lidars[channel], key=lambda row: row["timestamp"])
        if split is not None:
            key_frames = self._in_split(key_frames, split)
        self._images = self._images_by_sample([cameras] if isinstance(cameras, str) else cameras)
        self._key_frames = [row for row in key_frames if all(row["sample_token"] in each for each in self._images)]
        if not self._key_frames:
            raise DataError(f"data.args.cameras: no key frame in {self._folder} has an image from each. Name fewer.")
        dropped = len(key_frames) - len(self._key_frames)
        self.notes = [f"{dropped} key frames lack a camera's image, and are left out"] if dropped else []
        self.files = [path / row["filename"] for row in self._key_frames]
        self._labels = defaultdict(list)
        for row in self._table("sample_annotation").values():
            self._labels[row["sample_token"]].append(row)

    @property
    def scenes(self) -> list[str]:
        return [self._row("sample", row["sample_token"])["scene_token"] for row in self._key_frames]

    def frame(self, index: int) -> Frame:
        key = self._key_frames[index]
        token = key["sample_token"]
        from_world = np.linalg.inv(self._to_world(key))
        sweeps = islice(self._sweeps(key, from_world), self._accumulation.sweeps)
        frame: Frame = {"points": self._accumulation.merge(sweeps)}
        frame |= camera_entries([self._camera(images[token], from_world) for images in self._images])
        if self._labels:
            frame["labels"] = {**self._boxes(token, from_world), OFFICIAL: self._in_world(key)}
        return frame

    def _key_rows(self, modality: str) -> dict[str, list[Row]]:
        """By channel, the rows of `sample_data` that are key frames of this kind of sensor."""
        by_channel = defaultdict(list)
        for row in self._table("sample_data").values():
            sensor = self._row("sensor", self._mount(row)["sensor_token"])
            if row["is_key_frame"] and sensor["modality"] == modality:
                by_channel[sensor["channel"]].append(row)
        return by_channel

    def _in_split(self, key_frames: list[Row], split: str | Sequence[str]) -> list[Row]:
        names = {token: row["name"] for token, row in self._table("scene").items()}
        wanted = scenes_of(split, self._folder, names.values())
        if absent := sorted(wanted - set(names.values())):
            raise DataError(
                f"data.args.split: {self._folder} lacks {len(absent)} of its {len(wanted)} scenes, such as "
                f"{absent[0]}. For a part of a dataset, list the scenes' names."
            )
        scenes = (self._row("sample", row["sample_token"])["scene_token"] for row in key_frames)
        chosen = [row for row, scene in zip(key_frames, scenes, strict=True) if names.get(scene) in wanted]
        if not chosen:
            raise DataError(f"data.args.split: {split!r} has no key frame in {self._folder}.")
        return chosen

    def _images_by_sample(self, cameras: Sequence[str]) -> list[dict[str, Row]]:
        channels = self._key_rows("camera") if cameras else {}
        for name in cameras:
            if name not in channels:
                raise DataError(f"data.args.cameras: {self._folder} has no camera '{name}'. {choices(name, channels)}")
        # T4 fills a dropped image's place with one that it marks as not valid.
        return [{row["sample_token"]: row for row in channels[name] if row.get("is_valid", True)} for name in cameras]

    def _sweeps(self, key: Row, from_world: np.ndarray) -> Iterator[Sweep]:
        """The key frame, and then ever earlier sweeps."""
        row = key
        while True:
            points = BinFrames(self._root / row["filename"], *self._options)[0]["points"].numpy()
            yield Sweep(points, from_world @ self._to_world(row), (key["timestamp"] - row["timestamp"]) / 1e6)
            if not row["prev"]:
                return
            row = self._row("sample_data", row["prev"])

    def _camera(self, row: Row, from_world: np.ndarray) -> Camera:
        file = self._root / row["filename"]
        intrinsics = np.array(self._mount(row).get("camera_intrinsic", []), float)
        size = (row.get("width", 0), row.get("height", 0))
        return Camera(str(file), open_image(file, file), intrinsics, size, from_world @ self._to_world(row))

    def _boxes(self, sample_token: str, from_world: np.ndarray) -> dict[str, torch.Tensor]:
        scored = self._scored(sample_token, self.label_names)
        return {
            "boxes": torch.from_numpy(self._box_rows([label for label, _ in scored], from_world)).float(),
            "classes": torch.tensor([self.label_names.index(name) for _, name in scored], dtype=torch.int64),
        }

    def _in_world(self, key: Row) -> dict[str, Any]:
        """What the official metric needs. It scores along the world's axes, and the LiDAR is tilted against those."""
        from_world = np.eye(4)
        from_world[:3, 3] = -np.array(self._row("ego_pose", key["ego_pose_token"])["translation"])
        scored = self._scored(key["sample_token"], CLASSES)
        racks = [label for label in self._labels.get(key["sample_token"], ()) if self._category(label) == _RACK]
        return {
            "lidar_pose": torch.from_numpy(from_world @ self._to_world(key)),
            "boxes": torch.from_numpy(self._box_rows([label for label, _ in scored], from_world)),
            "names": [name for _, name in scored],
            "attributes": [self._attribute(label) for label, _ in scored],
            "rack_poses": torch.from_numpy(np.reshape([from_world @ _pose(rack) for rack in racks], (-1, 4, 4))),
            "rack_sizes": torch.from_numpy(self._box_rows(racks, from_world)[:, 3:6].copy()),
        }

    def _scored(self, sample_token: str, classes: Sequence[str]) -> list[tuple[Row, str]]:
        """The labels that have one of these classes and at least one point, each with its class."""
        scored = []
        for label in self._labels.get(sample_token, ()):
            parts = self._category(label).split(".")
            names = [_SYNONYMS.get(part, part) for part in parts]
            known = [name for name in names if name in classes]
            if known and parts[-1] not in _NOT_SCORED and label["num_lidar_pts"] + label.get("num_radar_pts", 0):
                scored.append((label, known[0]))
        return scored

    def _box_rows(self, labels: Sequence[Row], from_world: np.ndarray) -> np.ndarray:
        rows = []
        for label in labels:
            pose = from_world @ _pose(label)
            width, length, height = label["size"]
            velocity = from_world[:2, :3] @ self._velocity(label)
            rows.append([*pose[:3, 3], length, width, height, np.arctan2(pose[1, 0], pose[0, 0]), *velocity])
        return np.array(rows, float).reshape(-1, 9)

    def _category(self, label: Row) -> str:
        return self._row("category", self._row("instance", label["instance_token"])["category_token"])["name"]

    def _attribute(self, label: Row) -> str:
        tokens = label.get("attribute_tokens")
        return self._row("attribute", tokens[0])["name"] if tokens else ""

    def _velocity(self, label: Row) -> np.ndarray:
        """From the object's labels before and after this one. NaN if it has neither, or they are too far apart."""
        ends = [self._row("sample_annotation", label[side]) if label[side] else label for side in ("prev", "next")]
        first, last = (self._row("sample", end["sample_token"])["timestamp"] for end in ends)
        seconds = (last - first) / 1e6
        gaps = sum(1 for side in ("prev", "next") if label[side])
        is_tracked = 0 < seconds <= gaps * LONGEST_TRACK_GAP
        return np.subtract(ends[1]["translation"], ends[0]["translation"]) / (seconds if is_tracked else np.nan)

    def _to_world(self, row: Row) -> np.ndarray:
        return _pose(self._row("ego_pose", row["ego_pose_token"])) @ _pose(self._mount(row))

    def _mount(self, row: Row) -> Row:
        return self._row("calibrated_sensor", row["calibrated_sensor_token"])

    def _row(self, table: str, token: str) -> Row:
        if token not in self._table(table):
            raise DataError(f"{self._folder / table}.json has no row with the token '{token}', which another names.")
        return self._table(table)[token]

    def _read_table(self, name: str) -> dict[str, Row]:
        try:
            return {row["token"]: row for row in json.loads((self._folder / f"{name}.json").read_bytes())}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(f"{self._folder / name}.json is not a table: {error}") from error


def _only(names: Collection[str]) -> str | None:
    return next(iter(names)) if len(names) == 1 else None


def _pose(row: Row) -> np.ndarray:
    return pose_matrix(Rotation.from_quat(row["rotation"], scalar_first=True), row["translation"])
