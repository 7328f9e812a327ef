"""A recording's topics, whose messages are read when they are asked for."""

import weakref
from bisect import bisect_left
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import cache, cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rosbags import rosbag1
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from stagecast.errors import DataError, choices
from stagecast.lidar.bags.storage import Reader, bag_parts, log_times, open_part, reading

SECOND = 10**9
LONGEST_LATENCY = 2 * SECOND  # the most by which the log times of two messages with the same stamp differ
TRANSFORMS = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")


class Bag:
    def __init__(self, path: Path) -> None:
        self.path = path
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        self._readers: list[Reader] = []
        for part in bag_parts(path):
            reader = open_part(part)
            self._readers.append(reader)
            stack.callback(reader.close)
        connections = [each for reader in self._readers for each in reader.connections]
        self.types = {each.topic: each.msgtype for each in connections}
        self.filled = {each.topic for each in connections if each.msgcount}  # the topics that have messages

    def names(self, types: Collection[str]) -> list[str]:
        return sorted(name for name, kind in self.types.items() if kind in types)

    def find(self, name: str) -> str | None:
        """ROS 1 records a topic as it was asked for, with its leading slash or without."""
        return next((each for each in self.types if each.lstrip("/") == name.lstrip("/")), None)

    def topic(self, wanted: str, types: Collection[str], key: str) -> "Topic":
        """Raises `DataError` unless it has messages of one of `types`. `key` is where config names it."""
        name = self.find(wanted)
        if name is None or self.types[name] not in types:
            problem = f"has no topic {wanted}" if name is None else f"has {self.types[name]} on {name}"
            raise DataError(f"{key}: {self.path} {problem}. {choices(wanted, self.names(types))}")
        if name not in self.filled:
            raise DataError(f"{self.path}: the topic {name} is empty. Record it again, or name another in {key}.")
        return Topic(self.path, name, self.types[name], self._readers)


class Topic:
    """A message has two times, in nanoseconds: when it was recorded (its log time), and its sensor's stamp."""

    def __init__(self, path: Path, name: str, kind: str, readers: list[Reader]) -> None:
        self.path = path
        self.name = name
        self.kind = kind
        found = {reader: [each for each in reader.connections if each.topic == name] for reader in readers}
        self._connections = {reader: each for reader, each in found.items() if each}
        self._stamps: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.log_times)

    def origin(self, index: int) -> str:
        return f"{self.path}, message {index} of {self.name}"

    @cached_property
    def log_times(self) -> np.ndarray:
        by_reader = [self._times_in(reader) for reader in self._connections]
        parts = sorted((times for times in by_reader if len(times)), key=lambda times: times[0])
        if any(earlier[-1] > later[0] for earlier, later in pairwise(parts)):
            raise DataError(f"{self.path} holds bags that overlap in time on {self.name}. Name one in data.path.")
        return np.concatenate(parts)

    def message(self, index: int) -> Any:
        time = int(self.log_times[index])
        earlier_at_same_time = index - int(self.log_times.searchsorted(time))
        found = next(islice(self.between(time, time + 1), earlier_at_same_time, None), None)
        if found is None:
            raise DataError(f"{self.origin(index)} is in the bag's index, but not in its data. Copy it again.")
        _, message = found
        self._stamps[index] = stamp_of(message)
        return message

    def stamp(self, index: int) -> int:
        if index not in self._stamps:
            self.message(index)
        return self._stamps[index]

    def between(self, start: int, stop: int) -> Iterator[tuple[int, Any]]:
        """Each message that was recorded from `start` to just before `stop`, after its log time."""
        for reader, connections in self._connections.items():
            if stop <= reader.start_time or reader.end_time <= start:
                continue
            is_ros1 = isinstance(reader, rosbag1.Reader)
            types = message_types(is_ros1)
            decode = types.deserialize_ros1 if is_ros1 else types.deserialize_cdr
            with reading(str(reader.path)):
                for _, time, data in reader.messages(connections, max(start, 0), stop):
                    yield time, decode(data, self.kind)

    def nearest(self, stamp: int, log_time: int) -> int | None:
        """Of the messages that were recorded around `log_time`, the one whose stamp is nearest."""
        around = range(*self.log_times.searchsorted([log_time - LONGEST_LATENCY, log_time + LONGEST_LATENCY]))
        after = bisect_left(around, stamp, key=self.stamp)
        neighbours = around[max(after - 1, 0) : after + 1]
        return min(neighbours, key=lambda index: abs(self.stamp(index) - stamp), default=None)

    def _times_in(self, reader: Reader) -> np.ndarray:
        with reading(str(reader.path)):
            times = log_times(reader, self.name)
        count = sum(each.msgcount for each in self._connections[reader])
        if len(times) < count:
            raise DataError(
                f"{reader.path} is cut short, or lacks its index: it lists {count:,} messages on {self.name}, and "
                f"{len(times):,} were found. Repair it with `ros2 bag reindex` or `mcap recover`."
            )
        return times


class Reading(NamedTuple):
    """One message of a sensor."""

    topic: Topic
    place: int  # its index in the topic
    message: Any

    @classmethod
    def of(cls, topic: Topic, place: int) -> "Reading":
        return cls(topic, place, topic.message(place))

    @property
    def log_time(self) -> int:
        return int(self.topic.log_times[self.place])

    @property
    def stamp(self) -> int:
        return stamp_of(self.message)

    @property
    def frame(self) -> str:
        return frame_of(self.message)

    @property
    def origin(self) -> str:
        return self.topic.origin(self.place)


def stamp_of(message: Any) -> int:
    return int(message.header.stamp.sec * SECOND + message.header.stamp.nanosec)


def frame_of(message: Any) -> str:
    return str(message.header.frame_id.lstrip("/"))


@cache
def message_types(is_ros1: bool) -> Typestore:
    """The messages that are read are the same in every release, and older bags carry no definitions."""
    if not is_ros1:
        return get_typestore(Stores.ROS2_HUMBLE)
    store = get_typestore(Stores.ROS1_NOETIC)
    for name in TRANSFORMS:
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", name))
    return store
