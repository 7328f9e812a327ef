"""What verify jobs store. No tolerance from config appears here."""

from __future__ import annotations

from pydantic import BaseModel

from stagecast.model.stages import StrEnum
from stagecast.runtime.records import Record
from stagecast.verify.picture import Picture

PIPELINE = "whole pipeline"
REFERENCE_IS_NAN = "the reference itself is NaN or infinite"


class Difference(BaseModel):
    """One output against its reference, over all frames."""

    is_float: bool = True
    elements: int = 0
    unequal: int = 0
    max_abs: float = 0.0
    sum_abs: float = 0.0
    scale: float = 0.0  # the reference's largest finite magnitude
    fault: str | None = None  # what no tolerance can excuse
    where: str = ""  # the channel, and the frame, that differ most
    spread: float = 0.0  # the range of the reference in that channel
    share_of_range: float = 0.0  # the largest difference in that channel, over that range
    relative_error: float = 0.0  # the differences' root mean square over the standard deviation, in the worst channel
    times_rounding: float | None = None  # the difference over what rounding does to the reference, if that was tried
    is_rounding: bool = True
    share_of_rounding: float | None = None  # how near it is to the most that is called rounding, which is 1
    top_agreement: float | None = None  # of scores: how often the same channel is the largest
    class_flips: float = 0.0  # of labels: the share that surely changes, in the class that changes most
    class_detail: str = ""


class Gate(BaseModel, frozen=True):
    """The default limit of a `Figure`, which holds while it is at most the limit. Give the fields by keyword.

    Args:
        name: The key under which config's `verification.agreement` sets another limit.
        limit: For fp32, fp16 and bf16.
        quantized_limit: For int8, fp8 and auto.

    Raises:
        pydantic.ValidationError: A field is missing or has the wrong type.
    """

    name: str
    limit: float
    quantized_limit: float


class Figure(BaseModel):
    """A number that a task measured over all frames, for which lower is better. Give the fields by keyword.

    Args:
        name: As the report shows it, such as `depth.metres`. If the part before the first dot names a prediction
            that has a caveat, the figure is not judged.
        gate: Its limit, which is one of the task's `gates`.
        observed: None if there was nothing to measure. The verdict is then `partial` at best.
        detail: Words that the report shows beside the number.

    Raises:
        pydantic.ValidationError: A field is missing or has the wrong type.
    """

    name: str
    gate: Gate
    observed: float | None
    detail: str = ""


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
    PROBE = "probe"  # the range probe, which simulates a graph's precision on the CPU
    ACCELERATED = "accelerated"  # a stage's hand-tuned module
    EXPORT = "export"  # the fp32 graph against its module
    REPEAT = "repeat"  # the reference against itself
    IMPORT = "import"  # forward() against what the training framework predicted
    STAGES = "stages"  # the stage list in PyTorch against forward()


class Check(BaseModel):
    """What was measured when the side named `test` was compared with the side named `ref`."""

    subject: str  # a stage, or PIPELINE
    role: Role
    ref: str
    test: str
    precision: str = "fp32"  # the coarsest in which the test computes
    executed_by: dict[str, str] = {}
    frames: int = 0
    outputs: dict[str, Difference] = {}
    figures: list[Figure] = []
    has_task: bool = False  # something other than the values themselves says whether the predictions agree
    pictures: list[Picture] = []  # of the worst frames
    metric: MetricDrop | None = None
    error: str | None = None
    hint: str | None = None  # shown if the check fails
    notes: list[str] = []


class Measurements(Record):
    checks: list[Check] = []
    not_run: list[str] = []
    notes: list[str] = []
    ran_in: dict[str, str] = {}  # each layer's precision, where the engine inspector shows it

    def joined(self, other: Measurements) -> Measurements:
        return Measurements(
            checks=self.checks + other.checks,
            not_run=self.not_run + other.not_run,
            notes=self.notes + other.notes,
            ran_in=self.ran_in | other.ran_in,
        )
