"""A bag as frames: one for each message of a leading topic, with earlier sweeps and the nearest images."""

from collections.abc import Mapping, Sequence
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
    """`format: rosbag`: a frame for each message of one topic, the leading topic.

    Args:
        path: A ROS 2 bag's folder, a `.mcap`, `.db3` or `.bag` file, or a folder of such files.
        topic: The leading topic. By default the only one with point clouds or, if there is none, with images.
        sensor: `lidar` or `camera`, to lead with the only topic of that kind.
        sweeps: How many point clouds make a frame. Earlier ones are moved through /tf and /tf_static.
        fixed_frame: A frame of /tf that is at rest. By default the nearest of `FIXED_FRAMES` above the sensor.
        own_vehicle: Returns within this many metres, in both x and y, are dropped.
        cameras: Image topics, or a mapping from each to its CameraInfo topic.
        max_offset: The most seconds between a frame's stamp and that of its images.
        columns, features, intensity_max, model_intensity_max: See `PointLayout`.

    Raises:
        DataError: If the bag is damaged, or lacks a topic, a transform or an image that is needed. Much of this shows
            only when a frame is read.
    """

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
        self._max_offset = max_offset
        self._bag = bag = Bag(path)
        names = [cameras] if isinstance(cameras, str) else list(cameras)
        infos = cameras if isinstance(cameras, Mapping) else {}
        self._cameras = [CameraTopics(bag, name, infos.get(name)) for name in names]
        first_camera = names[0] if names else None
        self._lead = _leading_topic(bag, topic, sensor, first_camera)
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
        self._places = np.concatenate(scenes)  # each frame's message in the leading topic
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
        return self._lead.origin(int(self._places[index]))

    def leading(self, index: int) -> Reading:
        """A frame's own message."""
        return Reading.of(self._lead, int(self._places[index]))

    def frame(self, index: int) -> Frame:
        scene_start = int(self.scenes.searchsorted(self.scenes[index]))
        oldest = max(scene_start, index - self._accumulation.sweeps + 1)
        sweeps = [self.leading(each) for each in range(index, oldest - 1, -1)]
        lead = sweeps[0]
        images = self._images_for(lead)
        poses = self._poses_of(lead, [*sweeps, *images])
        motions, camera_poses = poses[: len(sweeps)], poses[len(sweeps) :]
        frame: Frame = {}
        if self._lead.kind == CLOUD:
            clouds = (self._sweep(lead, sweep, motion) for sweep, motion in zip(sweeps, motions, strict=True))
            frame["points"] = self._accumulation.merge(clouds)
        elif not images:
            frame["image"] = message_image(lead.message, lead.origin)
        views = zip(self._cameras, images, camera_poses, strict=True)
        return frame | camera_entries([topics.camera(image, pose) for topics, image, pose in views])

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
        columns.pop("time", None)  # a driver's `time` runs within one sweep, in its own units; ours is the sweep's lag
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
        """Without the incomplete frames at either end, since a recorder subscribes to its topics one by one.

        A gap farther inside is an error when it is read.
        """
        start = self._incomplete_frames(scene)
        stop = len(scene) - self._incomplete_frames(scene[::-1])
        return scene[start:stop]

    def _incomplete_frames(self, places: np.ndarray) -> int:
        """How many come before the first that has its pose and its images."""
        times = self._lead.log_times[places]
        count = 0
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
        by_kind = [bag.names(types) for types in kinds]
        fitting = next((topics for topics in by_kind if topics), [])
        if not fitting:
            found = ", ".join(f"{topic} ({kind})" for topic, kind in sorted(bag.types.items())) or "none"
            raise DataError(f"{bag.path} has no topic of {' or '.join(allowed)}. Its topics are: {found}.")
        # If all are empty, one is kept, so that the error below says so.
        fitting = [each for each in fitting if each in bag.filled] or fitting[:1]
        if first_camera and bag.types[fitting[0]] != CLOUD:
            fitting = [first_camera]
        if len(fitting) > 1:
            raise DataError(
                f"{bag.path} has several fitting topics: {', '.join(fitting)}. Name one in data.args.topic."
            )
        name = fitting[0]
    return bag.topic(name, allowed, "data.args.topic")
