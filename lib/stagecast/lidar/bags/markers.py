"""Predictions as ROS 2 markers in an MCAP file, at the times of the frames that they are about."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import ImageColor
from rosbags.interfaces import Connection, Nodetype
from rosbags.rosbag2 import StoragePlugin, Writer

from stagecast.lidar import pictures
from stagecast.lidar.bags.bag import Reading, message_types
from stagecast.lidar.bags.clouds import CLOUD
from stagecast.lidar.bags.images import message_image
from stagecast.lidar.detection import Detection3D
from stagecast.lidar.segmentation import PointSegmentation
from stagecast.model.images import resized_size
from stagecast.verify.picture import class_colour
from stagecast.verify.task import Predictions, Task
from stagecast.verify.tasks.box_matching import Boxes
from stagecast.verify.tasks.detection2d import Detection2D, in_pixels

SPACE_TOPIC, IMAGE_TOPIC = "/stagecast/markers", "/stagecast/image_markers"
TEXT_HEIGHT, POINT_SIZE = 0.6, 0.1  # metres
MARKED_TASKS = (Detection3D, PointSegmentation, Detection2D)
_TYPES = message_types(is_ros1=False)
Marker: Any = _TYPES.types["visualization_msgs/msg/Marker"]
ImageMarker: Any = _TYPES.types["visualization_msgs/msg/ImageMarker"]


class MarkerWriter:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._connections: dict[str, Connection] = {}
        self.unmarked = 0  # frames whose predictions could not be placed in the recording

    def add(self, lead: Reading, task: Task, sample: Predictions, predictions: Predictions) -> None:
        time = lead.message.header.stamp  # it may be ROS 1's type
        stamp = _message("builtin_interfaces/msg/Time", time.sec, time.nanosec)
        header = _message("std_msgs/msg/Header", stamp, lead.frame)
        is_cloud = lead.topic.kind == CLOUD
        if is_cloud and isinstance(task, Detection3D):
            self._write_array(lead, header, _boxes(header, task, predictions))
        elif is_cloud and isinstance(task, PointSegmentation) and task.recognizes(sample, predictions):
            self._write_array(lead, header, _classes(header, task, sample, predictions))
        elif not is_cloud and isinstance(task, Detection2D):
            self._write_outlines(lead, header, sample, Boxes.of(task.decode(predictions)))
        else:
            self.unmarked += 1

    def _write_array(self, lead: Reading, header: Any, markers: Iterator[Any]) -> None:
        clearing = _marker(header, "", 0, Marker.CUBE, 0, action=Marker.DELETEALL)
        self._write(SPACE_TOPIC, lead, _message("visualization_msgs/msg/MarkerArray", [clearing, *markers]))

    def _write_outlines(self, lead: Reading, header: Any, sample: Predictions, found: Boxes) -> None:
        image = message_image(lead.message, lead.origin)
        if (size := resized_size(image, sample)) is None:
            self.unmarked += 1
            return
        boxes = in_pixels(found.boxes, size) * np.tile(np.divide(image.size, size), 2)
        ends = boxes[:, [0, 1, 2, 1, 2, 1, 2, 3, 2, 3, 0, 3, 0, 3, 0, 1]].reshape(-1, 2)  # both ends of the four sides
        marker = _blank(
            ImageMarker.__msgtype__,
            header=header,
            ns="boxes",
            type=ImageMarker.LINE_LIST,
            scale=2.0,
            outline_color=_colour(0),
            points=[_point(x, y, 0) for x, y in ends.tolist()],
            outline_colors=[_colour(label) for label in found.labels.repeat(8).tolist()],
        )
        self._write(IMAGE_TOPIC, lead, marker)

    def _write(self, topic: str, lead: Reading, message: Any) -> None:
        if topic not in self._connections:
            self._connections[topic] = self._writer.add_connection(topic, message.__msgtype__, typestore=_TYPES)
        self._writer.write(self._connections[topic], lead.log_time, _TYPES.serialize_cdr(message, message.__msgtype__))


@contextmanager
def writing_markers(path: Path) -> Iterator[MarkerWriter]:
    """rosbags writes a folder, whose one file holds all that a player needs."""
    with TemporaryDirectory() as folder:
        with Writer(Path(folder, "markers"), version=8, storage_plugin=StoragePlugin.MCAP) as writer:
            yield MarkerWriter(writer)
        shutil.copyfile(Path(folder, "markers", "markers.mcap"), path)


def _boxes(header: Any, task: Detection3D, predictions: Predictions) -> Iterator[Any]:
    found = Boxes.of(task.decode(predictions))
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    for number, (box, score, label) in enumerate(rows):
        x, y, z, length, width, height, yaw = box[:7]
        pose = _pose(x, y, z, yaw)
        size = _vector(length, width, height)
        yield _marker(header, "boxes", number, Marker.CUBE, label, pose=pose, scale=size, color=_colour(label, 0.5))
        above = _pose(x, y, z + height / 2 + TEXT_HEIGHT)
        text = f"{task.class_name(label)} {score:.2f}"
        size = _vector(0, 0, TEXT_HEIGHT)
        yield _marker(header, "names", number, Marker.TEXT_VIEW_FACING, label, pose=above, scale=size, text=text)


def _classes(header: Any, task: Task, sample: Predictions, predictions: Predictions) -> Iterator[Any]:
    points = pictures.thinned(pictures.points_of(sample))
    labels = pictures.thinned(predictions["labels"].numpy())
    for label in np.unique(labels[labels >= 0]).tolist():
        own = [_point(*row) for row in points[labels == label, :3].tolist()]
        size = _vector(POINT_SIZE, POINT_SIZE, 0)
        yield _marker(header, str(task.class_name(label)), label, Marker.POINTS, label, scale=size, points=own)


def _marker(header: Any, group: str, number: int, kind: int, label: int, **fields: Any) -> Any:
    usual = {"header": header, "ns": group, "id": number, "type": kind, "pose": _pose(0, 0, 0), "color": _colour(label)}
    return _blank(Marker.__msgtype__, **usual | fields)


def _blank(kind: str, **fields: Any) -> Any:
    """A message with these fields, and the others zero or empty. rosbags' messages have no defaults."""
    _constants, definitions = _TYPES.fielddefs[kind]
    values = {}
    for name, (node_type, detail) in definitions:
        values[name] = fields[name] if name in fields else _default(node_type, detail)
    return _TYPES.types[kind](**values)


def _default(node_type: Nodetype, detail: Any) -> Any:
    if node_type == Nodetype.NAME:  # a nested message
        return _blank(detail)
    if node_type == Nodetype.BASE:
        return "" if detail[0] == "string" else 0
    element_type = detail[0][0]  # of an array, which rosbags wants as a list of messages or as NumPy's
    return [] if element_type == Nodetype.NAME else np.zeros(0, np.uint8)


def _message(kind: str, *values: Any) -> Any:
    return _TYPES.types[kind](*values)


def _pose(x: float, y: float, z: float, yaw: float = 0) -> Any:
    turn = _message("geometry_msgs/msg/Quaternion", 0, 0, np.sin(yaw / 2), np.cos(yaw / 2))
    return _message("geometry_msgs/msg/Pose", _point(x, y, z), turn)


def _point(*values: float) -> Any:
    return _message("geometry_msgs/msg/Point", *values)


def _vector(*values: float) -> Any:
    return _message("geometry_msgs/msg/Vector3", *values)


def _colour(label: int, opacity: float = 1) -> Any:
    return _message("std_msgs/msg/ColorRGBA", *np.divide(ImageColor.getrgb(class_colour(label)), 255), opacity)
