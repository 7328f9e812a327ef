"""Where a sensor was at the time of one message, as seen from another at the time of its own."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from stagecast.lidar.bags.bag import LONGEST_LATENCY, SECOND, Bag, Reading, Topic
from stagecast.lidar.bags.transforms import LONGEST_GAP, NotRecordedError, Transforms, Tree

# The frames that REP 105 fixes to the ground. `odom` never jumps, as `map` may.
FIXED_FRAMES = ("odom", "map", "world")
# How far around the messages /tf is read. The narrow margin is tried first, since it is far quicker.
NARROW, WIDE = SECOND // 5, LONGEST_LATENCY + LONGEST_GAP


class Poses:
    """Without a fixed frame, the vehicle's motion is not known, and sensors are placed as they are mounted."""

    def __init__(self, bag: Bag, lead: Topic, fixed_frame: str | None) -> None:
        self._transforms = Transforms(bag)
        middle = Reading.of(lead, len(lead) // 2)
        self.sensor_frame = middle.frame
        self.fixed_frame = fixed_frame.lstrip("/") if fixed_frame else self._usual_fixed_frame(middle)

    def relative_to(self, lead: Reading, readings: Sequence[Reading]) -> list[np.ndarray]:
        """For each reading, the 4 x 4 matrix from its sensor, at its stamp, to the lead's sensor at the lead's."""
        times = [each.log_time for each in (lead, *readings)]
        with suppress(NotRecordedError):
            return self._in_tree(self._transforms.tree(min(times), max(times), NARROW), lead, readings)
        return self._in_tree(self._transforms.tree(min(times), max(times), WIDE), lead, readings)

    def _in_tree(self, tree: Tree, lead: Reading, readings: Sequence[Reading]) -> list[np.ndarray]:
        within = self.fixed_frame or lead.frame
        to_lead = np.linalg.inv(tree.pose(lead.frame, within, lead.stamp))
        return [to_lead @ tree.pose(each.frame, within, each.stamp) for each in readings]

    def _usual_fixed_frame(self, reading: Reading) -> str | None:
        """The nearest of FIXED_FRAMES above the sensor's frame, in any namespace."""
        for margin in (NARROW, WIDE):
            tree = self._transforms.tree(reading.log_time, reading.log_time, margin)
            for name in tree.ancestors(reading.frame):
                if name.rpartition("/")[2] in FIXED_FRAMES:
                    return name
        return None
