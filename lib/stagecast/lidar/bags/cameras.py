"""A camera's two topics: its images and its calibration."""

import re
from pathlib import PurePosixPath

import numpy as np

from stagecast.errors import DataError, choices
from stagecast.lidar.bags.bag import SECOND, Bag, Reading
from stagecast.lidar.bags.images import IMAGES, message_image
from stagecast.lidar.bags.transforms import NotRecordedError
from stagecast.lidar.cameras import Camera

CAMERA_INFO = ("sensor_msgs/msg/CameraInfo",)
KEY = "data.args.cameras"


class CameraTopics:
    def __init__(self, bag: Bag, images: str, info: str | None) -> None:
        self.images = bag.topic(images, IMAGES, KEY)
        self._info = bag.topic(info or _info_beside(bag, self.images.name), CAMERA_INFO, KEY)
        # image_proc's name for images without distortion, which the projection matrix describes.
        self._is_rectified = bool(re.search(r"[/_]rect", self.images.name))

    def match(self, lead: Reading, max_offset: float) -> Reading:
        """The image whose stamp is nearest."""
        stamp = lead.stamp
        index = self.images.nearest(stamp, lead.log_time)
        offset = np.inf if index is None else abs(self.images.stamp(index) - stamp) / SECOND
        if index is None or offset > max_offset:
            nearest = "none was recorded near it" if index is None else f"the nearest is {offset:.3f} s away"
            raise NotRecordedError(
                f"{self.images.path} has no image on {self.images.name} for the frame at {stamp / SECOND:.3f} s: "
                f"{nearest}. Raise data.args.max_offset from {max_offset}, or check the sensors' clocks."
            )
        if stamp == 0 and index + 1 < len(self.images) and self.images.stamp(index + 1) == 0:
            raise DataError(
                f"{self.images.path}: the stamps on {self.images.name} are all 0, so no image can be matched to a "
                "frame. Have its driver fill them in, or leave it out of `cameras`."
            )
        return Reading.of(self.images, index)

    def camera(self, image: Reading, pose: np.ndarray) -> Camera:
        """With the last calibration before the image, or else the first of all: a latched one is recorded only once."""
        place = self._info.log_times.searchsorted(image.log_time, side="right")
        info = self._info.message(max(int(place) - 1, 0))
        camera, projection = (info.K, info.P) if hasattr(info, "K") else (info.k, info.p)  # ROS 1 has capitals
        has_projection = projection[0] != 0
        intrinsics = projection.reshape(3, 4)[:, :3] if self._is_rectified and has_projection else camera.reshape(3, 3)
        pixels = message_image(image.message, image.origin)
        return Camera(image.origin, pixels, intrinsics, (info.width, info.height), pose)


def _info_beside(bag: Bag, images: str) -> str:
    """The CameraInfo topic of these images. ROS keeps it in their namespace, without the name of the transport."""
    image_topic = PurePosixPath(images.removesuffix("/compressed"))
    for namespace in (image_topic, image_topic.parent):
        if name := bag.find(str(namespace / "camera_info")):
            return name
    raise DataError(
        f"{KEY}: {bag.path} has no {image_topic.parent / 'camera_info'} for {images}. "
        f"Give the cameras as {{IMAGE_TOPIC: INFO_TOPIC}}. {choices(images, bag.names(CAMERA_INFO))}"
    )
