"""Earlier sweeps, moved into the frame of the latest."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from stagecast.errors import DataError


class Sweep(NamedTuple):
    points: np.ndarray
    motion: np.ndarray  # 4 x 4, from where the sensor was then to where it is now
    lag: float  # seconds


@dataclass(frozen=True)
class Accumulation:
    sweeps: int
    features: Sequence[str]
    own_vehicle: float  # returns within this many metres, in both x and y, are dropped
    keeps_latest_whole: bool = False  # drop those returns only from the earlier sweeps
    pads: bool = False  # where there is no earlier sweep at all, copies of the latest take their place

    def __post_init__(self) -> None:
        if not isinstance(self.sweeps, int) or self.sweeps < 1:
            raise DataError(f"data.args.sweeps is {self.sweeps!r}; expected a whole number from 1.")
        if (self.sweeps > 1 or self.own_vehicle) and list(self.features[:3]) != ["x", "y", "z"]:
            raise DataError("data.features must start with x, y, z for sweeps to be moved.")

    def merge(self, sweeps: Iterable[Sweep]) -> torch.Tensor:
        """One cloud, from sweeps with the latest first. It may change their points in place."""
        clouds: list[np.ndarray] = []
        for number, (points, motion, lag) in enumerate(sweeps):
            is_earlier = number > 0
            if is_earlier or not self.keeps_latest_whole:
                points = self._beyond_vehicle(points)
            if is_earlier:
                points[:, :3] = points[:, :3] @ motion[:3, :3].T + motion[:3, 3]
            if "time" in self.features:
                points[:, self.features.index("time")] = lag
            clouds.append(points)
        if self.pads and len(clouds) == 1:
            clouds += [self._beyond_vehicle(clouds[0])] * (self.sweeps - 1)
        return torch.from_numpy(np.concatenate(clouds))

    def _beyond_vehicle(self, points: np.ndarray) -> np.ndarray:
        if not self.own_vehicle:
            return points
        return points[np.abs(points[:, :2]).max(axis=1) >= self.own_vehicle]


def pose_matrix(rotation: Rotation, translation: ArrayLike) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3] = rotation.as_matrix()
    matrix[:3, 3] = translation
    return matrix
