"""A seeded spinning LiDAR, ray-cast over sloping ground, clutter and labelled moving objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

CLASSES = ("car", "truck", "pedestrian")
POINT_CLASSES = (*CLASSES, "wall", "pole", "bush", "ground")
SENSOR_HEIGHT = 1.8
SWEEP_PERIOD = 0.1
FEWEST_POINTS = 5  # an object with fewer returns gets no label
UNTRACKED_SHARE = 0.1  # of the objects, whose velocity is given as NaN


@dataclass(frozen=True)
class Kind:
    label: int  # in POINT_CLASSES; those that are also in CLASSES get a box
    size: tuple[float, float, float]
    spread: float  # of each size, as a share
    top_speed: float
    count: tuple[int, int]  # per 80 m square
    # Solid parts, in shares of the object's box: rear, front, bottom, top.
    parts: tuple[tuple[float, float, float, float], ...] = ((-0.5, 0.5, 0.0, 1.0),)


KINDS = (
    Kind(0, (4.5, 1.9, 1.6), 0.1, 10.0, (8, 18), ((-0.5, 0.5, 0.12, 0.6), (-0.45, 0.15, 0.6, 1.0))),
    Kind(1, (8.0, 2.5, 3.1), 0.15, 8.0, (1, 4), ((-0.5, 0.22, 0.15, 1.0), (0.26, 0.5, 0.1, 0.7))),
    Kind(2, (0.7, 0.65, 1.75), 0.12, 1.8, (3, 9)),
    Kind(3, (12.0, 0.4, 3.0), 0.5, 0.0, (2, 6)),
    Kind(4, (0.25, 0.25, 5.0), 0.3, 0.0, (5, 14)),
    Kind(5, (1.6, 1.5, 0.8), 0.4, 0.0, (4, 10)),
)


@dataclass(frozen=True)
class SimulatedScenes(Sequence[dict[str, Any]]):
    """Samples of `points` and `labels` ({boxes, classes}). A frame depends on (seed, index) alone.

    Args:
        frames: How many there are.
        seed: Another gives other scenes.
        extent: Objects lie within this many metres along x and y.
        beams, azimuth_steps: The rays of one sweep, vertically and around.
        sweeps: How many make a frame, 0.1 s apart.
        point_labels: Make `labels` each point's index in POINT_CLASSES.
    """

    frames: int = 64
    seed: int = 0
    extent: float = 38.4
    beams: int = 32
    azimuth_steps: int = 720
    sweeps: int = 2
    point_labels: bool = False

    @property
    def label_names(self) -> tuple[str, ...]:
        return POINT_CLASSES if self.point_labels else CLASSES

    def __len__(self) -> int:
        return self.frames

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(self.frames)[index]]
        rng = np.random.default_rng([self.seed, range(self.frames)[index]])
        slope = rng.normal(0, 0.008, 2)
        kinds, boxes = self._place_objects(rng, slope)
        brightness = np.append(rng.uniform(5, 120, len(kinds)), 12.0)  # the last is the ground's
        sweeps, objects = [], []
        for sweep in range(self.sweeps):
            lag = sweep * SWEEP_PERIOD
            xyz, struck = self._sweep(rng, slope, kinds, boxes, lag)
            intensity = np.clip(brightness[struck] + rng.normal(0, 4, len(xyz)), 0, 255)
            sweeps.append(np.column_stack([xyz, intensity, np.full(len(xyz), lag)]))
            objects.append(struck)

        classes = np.array([kind.label for kind in kinds])
        points = torch.from_numpy(np.concatenate(sweeps)).float()
        struck = np.concatenate(objects)
        if self.point_labels:
            with_ground = np.append(classes, POINT_CLASSES.index("ground"))
            return {"points": points, "labels": torch.from_numpy(with_ground[struck])}
        returns = np.bincount(struck, minlength=len(kinds) + 1)
        labelled = (classes < len(CLASSES)) & (returns[:-1] >= FEWEST_POINTS)
        boxes[rng.random(len(boxes)) < UNTRACKED_SHARE, 7:] = np.nan
        return {
            "points": points,
            "labels": {
                "boxes": torch.from_numpy(boxes[labelled]).float(),
                "classes": torch.from_numpy(classes[labelled]),
            },
        }

    def _place_objects(self, rng: np.random.Generator, slope: np.ndarray) -> tuple[list[Kind], np.ndarray]:
        kinds, boxes = [], []
        taken = np.array([[0.0, 0.0, 3.0]])  # circles, starting with the sensor's vehicle
        for kind in KINDS:
            for _ in range(round(rng.integers(*kind.count) * max(self.extent / 40, 1))):
                size = np.array(kind.size) * rng.uniform(1 - kind.spread, 1 + kind.spread, 3)
                xy = rng.uniform(-1, 1, 2) * (self.extent - 1)
                radius = np.hypot(*size[:2]) / 2
                if (np.hypot(*(taken[:, :2] - xy).T) < taken[:, 2] + radius).any():
                    continue
                yaw = rng.uniform(-np.pi, np.pi)
                speed = rng.uniform(0, kind.top_speed)
                if rng.random() >= 0.6:  # parked
                    speed = 0.0
                z = xy @ slope - SENSOR_HEIGHT + size[2] / 2
                taken = np.vstack([taken, [*xy, radius]])
                kinds.append(kind)
                boxes.append([*xy, z, *size, yaw, speed * np.cos(yaw), speed * np.sin(yaw)])
        return kinds, np.array(boxes).reshape(-1, 9)

    def _sweep(
        self, rng: np.random.Generator, slope: np.ndarray, kinds: list[Kind], boxes: np.ndarray, lag: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """One revolution: its points, and the number of the object that each one struck. The ground comes last."""
        azimuth = (np.arange(self.azimuth_steps) + rng.random()) * 2 * np.pi / self.azimuth_steps
        # Beams crowd towards the horizon, as on real sensors.
        elevation = np.radians(4 - 28 * np.linspace(0, 1, self.beams) ** 1.5 + rng.normal(0, 0.05))
        around, up = np.meshgrid(azimuth, elevation, indexing="ij")
        rays = np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)], axis=2)

        descent = rays[..., :2] @ slope - rays[..., 2]
        distance = np.where(descent > 0, SENSOR_HEIGHT / np.maximum(descent, 1e-9), np.inf)
        struck = np.full(distance.shape, len(kinds))
        for number, (kind, box) in enumerate(zip(kinds, boxes, strict=True)):
            center = box[:3] - [*(box[7:] * lag), 0]
            half_angle = np.arcsin(min(np.hypot(*box[3:5]) / 2 / np.hypot(*center[:2]), 1))
            facing = np.cos(azimuth - np.arctan2(center[1], center[0])) >= np.cos(half_angle)
            to_object = _distance_to_object(rays[facing], center, box[3:6], box[6], kind)
            struck[facing] = np.where(to_object < distance[facing], number, struck[facing])
            distance[facing] = np.minimum(to_object, distance[facing])

        echoed = (distance < self.extent * 1.5) & (rng.random(distance.shape) > 0.03)
        ranges = distance[echoed] + rng.normal(0, 0.02, echoed.sum())
        return rays[echoed] * ranges[:, None], struck[echoed]


def _distance_to_object(rays: np.ndarray, center: np.ndarray, size: np.ndarray, yaw: float, kind: Kind) -> Any:
    """The slab test against each part, in the object's frame. Infinite where a ray misses."""
    rotation = np.array([[np.cos(yaw), -np.sin(yaw), 0], [np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
    sensor = -center @ rotation
    directions = rays @ rotation
    nearest = np.full(rays.shape[:-1], np.inf)
    for rear, front, bottom, top in kind.parts:
        corners = np.array([[rear, -0.5, bottom - 0.5], [front, 0.5, top - 0.5]]) * size
        low, high = ((corner - sensor) / directions for corner in corners)
        enter, leave = np.minimum(low, high).max(axis=-1), np.maximum(low, high).min(axis=-1)
        nearest = np.where((enter > 0) & (enter <= leave), np.minimum(nearest, enter), nearest)
    return nearest
