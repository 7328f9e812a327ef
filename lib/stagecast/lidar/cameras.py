"""A frame's cameras, and the entries that they add to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from stagecast.errors import DataError
from stagecast.model.frames import Frame


@dataclass(frozen=True)
class Camera:
    origin: str
    image: Image.Image
    intrinsics: np.ndarray
    calibrated_size: tuple[int, int]  # zeros where it is not known
    pose: np.ndarray  # 4 x 4, from the camera at the time of its image to the frame's sensor

    def __post_init__(self) -> None:
        if self.intrinsics.shape != (3, 3) or not self.intrinsics[0, 0]:
            raise DataError(f"{self.origin}: the camera has no intrinsics. Calibrate it, or leave it out of `cameras`.")
        if all(self.calibrated_size) and self.calibrated_size != self.image.size:
            found, expected = (" x ".join(map(str, size)) for size in (self.image.size, self.calibrated_size))
            raise DataError(
                f"{self.origin}: the image is {found}, but its intrinsics are for {expected}. Use the original images."
            )


def camera_entries(cameras: Sequence[Camera]) -> Frame:
    if not cameras:
        return {}
    return {
        "images": [camera.image for camera in cameras],
        "intrinsics": torch.tensor(np.stack([camera.intrinsics for camera in cameras]), dtype=torch.float32),
        "camera_poses": torch.tensor(np.stack([camera.pose for camera in cameras]), dtype=torch.float32),
    }
