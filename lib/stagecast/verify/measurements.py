"""What verify jobs store. No tolerance appears here."""

from __future__ import annotations

from enum import StrEnum

from pydantic import BaseModel

from stagecast.runtime.records import Record

PIPELINE = "whole pipeline"
MOST_PICTURES, MOST_POINTS = 2, 8000
BOX_KEYS = ("boxes", "scores", "labels")


class Difference(BaseModel):
    """One output against its reference, over all frames so far."""

    is_float: bool = True
    is_key: bool = False  # `unequal` then counts the entries that only one side selected
    elements: int = 0
    unequal: int = 0
    max_abs: float = 0.0
    sum_abs: float = 0.0
    scale: float = 0.0  # the reference's largest finite magnitude
    fault: str | None = None  # what no tolerance can excuse

    def joined(self, other: Difference) -> Difference:
        return Difference(
            is_float=self.is_float and other.is_float,
            is_key=self.is_key,
            elements=self.elements + other.elements,
            unequal=self.unequal + other.unequal,
            max_abs=max(self.max_abs, other.max_abs),
            sum_abs=self.sum_abs + other.sum_abs,
            scale=max(self.scale, other.scale),
            fault=self.fault or other.fault,
        )


class Detections(BaseModel):
    """Rows of x, y, z, length, width, height, yaw, and optionally vx, vy."""

    boxes: list[list[float]]
    scores: list[float]
    labels: list[int]
    proposals: list[int] | None = None
    margins: list[float] | None = None  # by how much each box's proposal made the cut


class PointClasses(BaseModel):
    """Enough of one frame's labels for a picture."""

    stride: int
    labels: list[int]  # the reference's, of every `stride`-th point
    flips: list[int]  # points whose label differs, up to MOST_POINTS
    flip_count: int


class MetricDrop(BaseModel):
    """`reference` and `test` hold the figure called `name`, and its details."""

    name: str
    frames: int
    reference: dict[str, float]
    test: dict[str, float]
    interval: tuple[float, float]  # 95% of the drop, by a paired bootstrap over frames

    @property
    def drop(self) -> float:
        return self.reference.get(self.name, 0) - self.test.get(self.name, 0)


class Role(StrEnum):
    BACKEND = "backend"  # an artifact that ships; only this can earn a pass
    PROBE = "probe"
    ACCELERATED = "accelerated"
    REPEAT = "repeat"  # the reference against itself
    IMPORT = "import"  # forward() against what the training framework predicted
    STAGES = "stages"  # the stage list in PyTorch against forward()


class Check(BaseModel):
    subject: str  # a stage, or PIPELINE
    role: Role
    ref: str
    test: str
    executed_by: dict[str, str] = {}
    frames: int = 0
    outputs: dict[str, Difference] = {}
    detections: list[tuple[Detections, Detections]] = []
    detection_frames: list[int] = []
    point_classes: dict[int, PointClasses] = {}  # of the worst frames
    metric: MetricDrop | None = None
    error: str | None = None
    hint: str | None = None  # shown if the check fails
    notes: list[str] = []

    def add(self, differences: dict[str, Difference]) -> None:
        for name, difference in differences.items():
            self.outputs[name] = self.outputs[name].joined(difference) if name in self.outputs else difference


class Measurements(Record):
    checks: list[Check] = []
    not_run: list[str] = []
    notes: list[str] = []
    ran_in: dict[str, str] = {}  # each layer's precision, where the engine inspector shows it
