"""A bag as frames: one for each message of a leading topic, with earlier sweeps and the nearest images."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stagecast.errors import DataError, choices
from stagecast.lidar.bags.bag import SECOND, Bag, Topic, frame_of, stamp_of
from stagecast.lidar.bags.cameras import CameraTopics
from stagecast.lidar.bags.clouds import CLOUD, cloud_columns
from stagecast.lidar.bags.images import IMAGES, message_image
from stagecast.lidar.bags.transforms import FIXED_FRAMES, MARGINS, NotRecordedError, Transforms, Tree
from stagecast.lidar.cameras import camera_entries
from stagecast.lidar.columns import FEATURES, LONGEST_TIME_LAG, PointLayout
from stagecast.lidar.sweeps import Accumulation, Sweep
from stagecast.model.frames import Frame, Frames

SENSORS = {"lidar": (CLOUD,), "camera": IMAGES}
SCENE_GAP = 2 * SECOND  # a longer pause on the leading topic starts a new scene
EDGE = SECOND  # within this of a scene's ends, the other topics may not have started yet, or have stopped


class Reading(NamedTuple):
    """One message of a sensor."""

    topic: Topic
    place: int
    message: Any

    @classmethod
    def of(cls, topic: Topic, place: int) -> "Reading":
        return cls(topic, place, topic.message(place))

    @property
    def log_time(self) -> int:
        return int(self.topic.log_times[self.place])

    @property
    def origin(self) -> str:
        return self.topic.origin(self.place)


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
        self._bag, self._max_offset = Bag(path), max_offset
        infos = (
            cameras
            if isinstance(cameras, Mapping)
            else dict.fromkeys([cameras] if isinstance(cameras, str) else cameras)
        )
        self._cameras = [CameraTopics(self._bag, images, info) for images, info in infos.items()]
        self._lead = _leading_topic(self._bag, topic, sensor, next(iter(infos), None))
        if sweeps > 1 and self._lead.kind != CLOUD:
            raise DataError(f"data.args.sweeps is for point clouds, but {self._lead.name} of {path} has images.")
        needs_poses = sweeps > 1 or bool(self._cameras)
        if needs_poses:
            self._transforms = Transforms(self._bag)
            self._fixed_frame = fixed_frame.lstrip("/") if fixed_frame else self._usual_fixed_frame()

        starts = np.flatnonzero(np.diff(self._lead.log_times) > SCENE_GAP) + 1
        scenes = np.split(np.arange(len(self._lead)), starts)
        scenes = [self._without_edges(scene) for scene in scenes] if needs_poses else scenes
        self._places = np.concatenate(scenes)
        self.scenes = np.repeat(np.arange(len(scenes)), [len(scene) for scene in scenes])
        dropped = len(self._lead) - len(self._places)
        note = f"{dropped} frames at the ends of the recording lack a transform or an image, and are left out"
        self.notes = [note] if dropped else []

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
        poses = self._poses(lead, [*sweeps, *images])
        frame: Frame = {}
        if self._lead.kind == CLOUD:
            frame["points"] = self._accumulation.merge(map(self._sweep, sweeps, poses, [lead] * len(sweeps)))
        elif not images:
            frame["image"] = message_image(lead.message, lead.origin)
        matched = zip(self._cameras, images, poses[len(sweeps) :], strict=True)
        return frame | camera_entries([camera.camera(each.place, each.message, pose) for camera, each, pose in matched])

    def _sweep(self, reading: Reading, motion: np.ndarray, lead: Reading) -> Sweep:
        lag = (stamp_of(lead.message) - stamp_of(reading.message)) / SECOND
        if reading is not lead and not 0 < lag <= max(
            LONGEST_TIME_LAG, 2 * (lead.log_time - reading.log_time) / SECOND
        ):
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
        stamp = stamp_of(lead.message)
        return [Reading.of(each.images, each.match(stamp, lead.log_time, self._max_offset)) for each in self._cameras]

    def _poses(self, lead: Reading, readings: Sequence[Reading]) -> list[np.ndarray]:
        """From each sensor at the time of its message, to the leading one at the time of its own."""
        if all(_same_place(each, lead) for each in readings):
            return [np.eye(4)] * len(readings)
        return self._looked_up(lead, readings)

    def _looked_up(self, lead: Reading, readings: Sequence[Reading]) -> list[np.ndarray]:
        times = [each.log_time for each in readings]
        narrow, wide = MARGINS
        with suppress(NotRecordedError):
            return self._poses_in(self._transforms.tree(min(times), max(times), narrow), lead, readings)
        return self._poses_in(self._transforms.tree(min(times), max(times), wide), lead, readings)

    def _poses_in(self, tree: Tree, lead: Reading, readings: Sequence[Reading]) -> list[np.ndarray]:
        within = self._fixed_frame or frame_of(lead.message)
        poses = [tree.pose(frame_of(each.message), within, stamp_of(each.message)) for each in (lead, *readings)]
        return list(np.linalg.inv(poses[0]) @ np.stack(poses[1:]))

    def _usual_fixed_frame(self) -> str | None:
        """Cameras can do without one, and are then placed as they are mounted."""
        frame = frame_of(self._lead.message(len(self._lead) // 2))
        found = self._transforms.fixed_frame(frame, self._lead.log_times)
        if found is None and self._accumulation.sweeps > 1:
            raise DataError(
                f"{self._bag.path} has no transform from '{frame}' to any of {', '.join(FIXED_FRAMES)}, so its sweeps "
                "cannot be moved. Record /tf and /tf_static, or name a frame at rest in data.args.fixed_frame."
            )
        return found

    def _without_edges(self, scene: np.ndarray) -> np.ndarray:
        """A recorder subscribes to its topics one by one. A gap farther inside is an error when it is read."""
        times, problems = self._lead.log_times[scene], []

        def is_left_out(place: int, edge: int) -> bool:
            try:
                lead = Reading.of(self._lead, int(scene[place]))
                readings = [lead, *self._images_for(lead)]
                (self._looked_up if self._accumulation.sweeps > 1 else self._poses)(lead, readings)
            except NotRecordedError as error:
                if abs(times[place] - times[edge]) > EDGE:
                    raise
                problems.append(error)
                return True
            return False

        first = next((place for place in range(len(scene)) if not is_left_out(place, 0)), None)
        if first is None:
            raise problems[0]
        last = next(place for place in reversed(range(len(scene))) if not is_left_out(place, -1))
        return scene[first : last + 1]


def _same_place(first: Reading, second: Reading) -> bool:
    return frame_of(first.message) == frame_of(second.message) and stamp_of(first.message) == stamp_of(second.message)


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
