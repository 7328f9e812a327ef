"""A bag as frames: one for each message of a leading topic, with earlier sweeps and the nearest images."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from stagecast.errors import DataError, choices
from stagecast.lidar.bags.bag import LONGEST_LATENCY, SECOND, Bag, Reading, Topic
from stagecast.lidar.bags.cameras import CameraTopics
from stagecast.lidar.bags.clouds import CLOUD, cloud_columns
from stagecast.lidar.bags.images import IMAGES, message_image
from stagecast.lidar.bags.poses import FIXED_FRAMES, Poses
from stagecast.lidar.bags.transforms import NotRecordedError
from stagecast.lidar.cameras import camera_entries
from stagecast.lidar.columns import FEATURES, PointLayout
from stagecast.lidar.sweeps import Accumulation, Sweep
from stagecast.model.frames import Frame, Frames

SENSORS = {"lidar": (CLOUD,), "camera": IMAGES}
SCENE_GAP = 2 * SECOND  # a longer pause on the leading topic starts a new scene
EDGE = SECOND  # within this of a scene's ends, the other topics may not have started yet, or have stopped


class BagFrames(Frames):
    """docs/frames.md explains the options."""

    def __init__(
        self,
        path: Path,
        topic: str | None = None,
        sensor: str | None = None,
        sweeps: int = 1,
        fixed_frame: str | None = None,
        own_vehicle: float = 0.0,
        cameras: Sequence[str] | Mapping[str, str] = (),
        max_offset: float = 0.1,
        columns: Sequence[str] | None = None,
        features: Sequence[str] = FEATURES,
        intensity_max: float | None = None,
        model_intensity_max: float | None = None,
    ) -> None:
        self._layout = PointLayout(columns, features, intensity_max, model_intensity_max)
        self._accumulation = Accumulation(sweeps, features, own_vehicle)
        self._max_offset, bag = max_offset, Bag(path)
        names = [cameras] if isinstance(cameras, str) else list(cameras)
        infos = cameras if isinstance(cameras, Mapping) else {}
        self._cameras = [CameraTopics(bag, name, infos.get(name)) for name in names]
        self._bag, self._lead = bag, _leading_topic(bag, topic, sensor, next(iter(names), None))
        if sweeps > 1 and self._lead.kind != CLOUD:
            raise DataError(f"data.args.sweeps is for point clouds, but {self._lead.name} of {path} has images.")

        starts = np.flatnonzero(np.diff(self._lead.log_times) > SCENE_GAP) + 1
        scenes = np.split(np.arange(len(self._lead)), starts)
        if sweeps > 1 or names:
            self._poses = Poses(bag, self._lead, fixed_frame)
            if sweeps > 1 and not self._poses.fixed_frame:
                raise DataError(
                    f"{path} has no transform from '{self._poses.sensor_frame}' to any of {', '.join(FIXED_FRAMES)}, "
                    "so its sweeps cannot be moved. Record /tf and /tf_static, or name a frame at rest in "
                    "data.args.fixed_frame."
                )
            scenes = [self._without_edges(scene) for scene in scenes]
        self._places = np.concatenate(scenes)
        self.scenes = np.repeat(np.arange(len(scenes)), [len(scene) for scene in scenes])

    @property
    def notes(self) -> list[str]:
        notes = []
        if dropped := len(self._lead) - len(self):
            notes.append(
                f"{dropped} frames at the ends of the recording lack a transform or an image, and are left out"
            )
        if self._accumulation.sweeps > 1 and self.scenes[-1]:
            notes.append(f"pauses cut the recording into {self.scenes[-1] + 1} scenes, and no sweep crosses one")
        return notes

    def __len__(self) -> int:
        return len(self._places)

    def origin(self, index: int) -> str:
        return self._lead.origin(self._places[index])

    def leading(self, index: int) -> Reading:
        return Reading.of(self._lead, int(self._places[index]))

    def frame(self, index: int) -> Frame:
        scene_start = int(self.scenes.searchsorted(self.scenes[index]))
        oldest = max(scene_start, index - self._accumulation.sweeps + 1)
        sweeps = [self.leading(each) for each in range(index, oldest - 1, -1)]
        lead, images = sweeps[0], self._images_for(sweeps[0])
        poses = self._poses_of(lead, [*sweeps, *images])
        motions, camera_poses = poses[: len(sweeps)], poses[len(sweeps) :]
        frame: Frame = {}
        if self._lead.kind == CLOUD:
            frame["points"] = self._accumulation.merge(map(partial(self._sweep, lead), sweeps, motions))
        elif not images:
            frame["image"] = message_image(lead.message, lead.origin)
        return frame | camera_entries(list(map(CameraTopics.camera, self._cameras, images, camera_poses)))

    def _sweep(self, lead: Reading, reading: Reading, motion: np.ndarray) -> Sweep:
        lag = (lead.stamp - reading.stamp) / SECOND
        longest_lag = (lead.log_time - reading.log_time + LONGEST_LATENCY) / SECOND
        if reading is not lead and not 0 < lag <= longest_lag:
            raise DataError(
                f"{reading.origin} is stamped {lag:.3f} s before message {lead.place}, so it is no earlier sweep of "
                "it. Check the sensor's clock, or set data.args.sweeps to 1."
            )
        columns = cloud_columns(reading.message, reading.origin)
        if not columns:  # a filter that kept no point may publish no field either
            return Sweep(np.zeros((0, len(self._layout.features)), np.float32), motion, lag)
        columns = self._layout.renamed(columns, reading.origin)
        columns.pop("time", None)  # a driver's is the time within the sweep, in units of its own
        return Sweep(self._layout.points(columns, reading.origin), motion, lag)

    def _images_for(self, lead: Reading) -> list[Reading]:
        return [camera.match(lead, self._max_offset) for camera in self._cameras]

    def _poses_of(self, lead: Reading, readings: Sequence[Reading]) -> list[np.ndarray]:
        """A lone sweep, or a lone camera, needs no transform."""
        is_alone = all((each.frame, each.stamp) == (lead.frame, lead.stamp) for each in readings)
        if is_alone and self._accumulation.sweeps == 1:
            return [np.eye(4)] * len(readings)
        return self._poses.relative_to(lead, readings)

    def _without_edges(self, scene: np.ndarray) -> np.ndarray:
        """A recorder subscribes to its topics one by one. A gap farther inside is an error when it is read."""
        return scene[self._incomplete_frames(scene) : len(scene) - self._incomplete_frames(scene[::-1])]

    def _incomplete_frames(self, places: np.ndarray) -> int:
        """How many come before the first that has its pose and its images."""
        times, count = self._lead.log_times[places], 0
        while True:
            lead = Reading.of(self._lead, int(places[count]))
            try:
                self._poses_of(lead, self._images_for(lead))
                return count
            except NotRecordedError:
                if count + 1 == len(places) or abs(times[count] - times[0]) > EDGE:
                    raise
            count += 1


def _leading_topic(bag: Bag, name: str | None, sensor: str | None, first_camera: str | None) -> Topic:
    """Unless one is named: the only topic with point clouds or, where there is none, with images."""
    if sensor and sensor not in SENSORS:
        raise DataError(f"data.args.sensor: unknown value '{sensor}'. {choices(sensor, SENSORS)}")
    kinds = [SENSORS[sensor]] if sensor else list(SENSORS.values())
    allowed = [each for types in kinds for each in types]
    if not name:
        fitting = next(filter(None, map(bag.names, kinds)), [])
        if not fitting:
            found = ", ".join(f"{topic} ({kind})" for topic, kind in sorted(bag.types.items())) or "none"
            raise DataError(f"{bag.path} has no topic of {' or '.join(allowed)}. Its topics are: {found}.")
        fitting = [each for each in fitting if each in bag.filled] or fitting[:1]
        if first_camera and bag.types[fitting[0]] != CLOUD:
            fitting = [first_camera]
        if len(fitting) > 1:
            raise DataError(
                f"{bag.path} has several fitting topics: {', '.join(fitting)}. Name one in data.args.topic."
            )
        name = fitting[0]
    return bag.topic(name, allowed, "data.args.topic")
