"""Poses from /tf and /tf_static, read around the times that are asked for."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from stagecast.errors import DataError
from stagecast.lidar.bags.bag import SECOND, TRANSFORMS, Bag, Topic, frame_of, stamp_of
from stagecast.lidar.sweeps import pose_matrix

LONGEST_GAP = SECOND  # between two poses that are interpolated


class NotRecordedError(DataError):
    """Another topic has nothing for the time of a frame."""


class Tree:
    """The transforms of one span of time."""

    def __init__(self, bag: Bag, static: Iterable[Any], moving: Iterable[Any]) -> None:
        self._bag = bag
        self._static = {_child_of(each): each for each in static}
        by_stamp: dict[str, dict[int, Any]] = defaultdict(dict)
        for each in moving:
            by_stamp[_child_of(each)][stamp_of(each)] = each
        self._moving = {child: [found[stamp] for stamp in sorted(found)] for child, found in by_stamp.items()}

    def ancestors(self, frame: str) -> list[str]:
        """From the frame itself up to the root."""
        chain = [frame]
        while (parent := self._parent(chain[-1])) is not None:
            if parent in chain:
                raise DataError(f"{self._bag.path}: the transforms of {' -> '.join(chain)} form a loop.")
            chain.append(parent)
        return chain

    def pose(self, frame: str, within: str, stamp: int) -> np.ndarray:
        """The 4 x 4 matrix from `frame` to `within`."""
        up, down = self.ancestors(frame), self.ancestors(within)
        common = next((each for each in up if each in down), None)
        if common is None:
            raise NotRecordedError(
                f"{self._bag.path} has no transform from '{frame}' to '{within}' at {stamp / SECOND:.3f} s: "
                f"it links only {' -> '.join(up)}. Record /tf and /tf_static."
            )
        frame_to_common = self._chained(up[: up.index(common)], stamp)
        within_to_common = self._chained(down[: down.index(common)], stamp)
        return np.linalg.inv(within_to_common) @ frame_to_common

    def _parent(self, child: str) -> str | None:
        if child in self._moving:
            return frame_of(self._moving[child][0])
        if child in self._static:
            return frame_of(self._static[child])
        return None

    def _chained(self, children: Sequence[str], stamp: int) -> np.ndarray:
        matrix = np.eye(4)
        for child in children:
            matrix = self._link(child, stamp) @ matrix
        return matrix

    def _link(self, child: str, stamp: int) -> np.ndarray:
        """From `child` to its parent, interpolated between the two transforms around `stamp`."""
        if child not in self._moving:
            return pose_matrix(*self._parts(self._static[child]))
        links = self._moving[child]
        after = bisect_left(links, stamp, key=stamp_of)
        if after < len(links) and stamp_of(links[after]) == stamp:
            return pose_matrix(*self._parts(links[after]))
        if not 0 < after < len(links) or stamp_of(links[after]) - stamp_of(links[after - 1]) > LONGEST_GAP:
            nearest = min(abs(stamp_of(each) - stamp) for each in links) / SECOND
            raise NotRecordedError(
                f"{self._bag.path} has no transform from '{child}' to '{frame_of(links[0])}' on both sides of "
                f"{stamp / SECOND:.3f} s; the nearest is {nearest:.3f} s away. Cut the bag to where /tf is whole."
            )
        first, second = links[after - 1 : after + 1]
        fraction = (stamp - stamp_of(first)) / (stamp_of(second) - stamp_of(first))
        rotation, position = self._parts(first)
        next_rotation, next_position = self._parts(second)
        step = Rotation.from_rotvec(fraction * (rotation.inv() * next_rotation).as_rotvec())
        return pose_matrix(rotation * step, position + fraction * (next_position - position))

    def _parts(self, link: Any) -> tuple[Rotation, np.ndarray]:
        rotation, translation = link.transform.rotation, link.transform.translation
        quaternion = np.array([rotation.x, rotation.y, rotation.z, rotation.w])
        position = np.array([translation.x, translation.y, translation.z])
        if not np.isfinite([*quaternion, *position]).all() or not quaternion.any():
            raise DataError(
                f"{self._bag.path}: the transform of '{_child_of(link)}' at {stamp_of(link) / SECOND:.3f} s is NaN, "
                "or its quaternion is 0. Check its publisher."
            )
        return Rotation.from_quat(quaternion), position


class Transforms:
    def __init__(self, bag: Bag) -> None:
        self._bag = bag
        self._moving = _topic(bag, "/tf")
        static = _topic(bag, "/tf_static")
        self._static = list(static.between(0, 2**63 - 1)) if static is not None else []

    def tree(self, first: int, last: int, margin: int) -> Tree:
        """For the messages that were recorded from `first` to `last`."""
        moving = self._moving.between(first - margin, last + margin) if self._moving is not None else ()
        # Of a frame's static transforms, `Tree` takes the last in the list. In this order that is the latest up to the
        # end of the span or, if there is none, the earliest after it.
        later = [message for time, message in reversed(self._static) if time > last]
        static = later + [message for time, message in self._static if time <= last]
        return Tree(self._bag, _links(static), _links(message for _, message in moving))


def _topic(bag: Bag, name: str) -> Topic | None:
    return bag.topic(name, TRANSFORMS, "data.path") if bag.find(name) in bag.filled else None


def _links(messages: Iterable[Any]) -> list[Any]:
    return [link for message in messages for link in message.transforms]


def _child_of(link: Any) -> str:
    return str(link.child_frame_id.lstrip("/"))
