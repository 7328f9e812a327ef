"""The one loop that runs two sides on the same frames and compares them.

`stagecast verify` runs it without torch, so only what runs a PyTorch model imports that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stagecast.errors import describe
from stagecast.runtime.arrays import Array, kind_of
from stagecast.verify.differences import Tally
from stagecast.verify.limits import STRICT, rounding_factor
from stagecast.verify.measurements import Check
from stagecast.verify.metric import PairedMetric
from stagecast.verify.pairing import paired_tensors
from stagecast.verify.picture import Picture
from stagecast.verify.task import Matched, Task

if TYPE_CHECKING:
    from stagecast.verify.rounding import Predictor

MOST_PICTURES = 2
Tensors = dict[str, Array]


@dataclass(frozen=True, eq=False)
class Frame:
    name: str  # for messages
    read: Callable[[], Tensors]  # gives tensors that may be written to
    labels: Any = None
    is_recorded: bool = True  # as opposed to made from a recorded one


class Reference:
    """The side that is trusted. With `remember`, each frame runs once, however many sides are compared with it."""

    def __init__(self, predict: Predictor, remember: bool = True) -> None:
        self.predict = predict
        self._remember = remember
        self._known: dict[Frame, dict[str, Any]] = {}

    def __call__(self, frame: Frame) -> dict[str, Any]:
        from stagecast.model.samples import copied

        if frame in self._known:
            return self._known[frame]
        result = copied(self.predict(frame.read()))
        if self._remember:
            self._known[frame] = result
        return result


@contextmanager
def recording_errors(check: Check) -> Iterator[None]:
    """Store any exception as the check's error, which fails it, so that the other checks still run."""
    try:
        yield
    except Exception as error:
        last_note = getattr(error, "__notes__", ())[-1:]  # the frame's name, if `_naming` added it
        check.error = ": ".join([*last_note, describe(error)])


@dataclass
class Comparison:
    """Compares one side with its reference, and writes what it measures into `check`.

    `run` measures the differences. `explain` then measures what rounding alone does to the reference, which tells a
    rounding error from a fault. A difference within `strict` of its channel's range needs no such explanation.
    """

    check: Check
    reference: Callable[[Frame], dict[str, Any]]
    task: Task
    metric: PairedMetric | None = None
    draws_pictures: bool = False
    strict: float | None = None
    tallies: dict[str, Tally] = field(default_factory=dict)
    errors: list[float] | None = None  # if it is a list, `run` appends each frame's error

    def run(self, frames: Iterable[Frame], test: Callable[[Tensors], dict[str, Any]], repeats: int = 1) -> None:
        """A frame that comes again is compared again, and scored once."""
        kept = []
        scored = set()
        worst: list[tuple[float, Frame, dict[str, Any]]] = []
        for frame in frames:
            with _naming(frame):
                expected = self.reference(frame)
                inputs = frame.read()
                for _ in range(repeats if frame.is_recorded else 1):
                    actual = test(frame.read())
                    matched = self.task.match(inputs, expected, actual)
                    _add(self.tallies, matched, frame)
                    kept.append(matched.kept)
            if frame.is_recorded and frame.name not in scored and not self._has_fault():
                scored.add(frame.name)
                if self.errors is not None:
                    self.errors.append(_error_of(matched))
                if self.metric:
                    self.metric.add(expected, actual, frame.labels)
                if self.draws_pictures:
                    worst.append((matched.badness, frame, actual))
                    worst.sort(key=lambda each: -each[0])
                    del worst[MOST_PICTURES:]
        self.check.frames = len(scored)
        self.check.figures = self.task.figures([each for each in kept if each is not None])
        self.check.metric = self.metric.result() if self.metric else None
        self.check.pictures = [picture for _, frame, actual in worst for picture in self._draw(frame, actual)]
        self._summarize()

    def explain(self, frames: Sequence[Frame], draws: Iterable[Callable[[Frame], dict[str, Any]]]) -> None:
        """Measure how far rounding moves the reference, for as long as some difference is unexplained."""
        for rounded in draws:
            if all(each.is_rounding or each.fault for each in self.check.outputs.values()):
                return
            moved = {name: tally.continued() for name, tally in self.tallies.items()}
            for frame in frames:
                matched = self.task.match(frame.read(), self.reference(frame), rounded(frame))
                _add(moved, matched, frame)
            for name, tally in self.tallies.items():
                tally.add_rounding(moved[name])
            self._summarize()

    def _draw(self, frame: Frame, actual: dict[str, Any]) -> list[Picture]:
        sample = frame.read()
        expected = self.reference(frame)
        picture = self.task.draw(sample, expected, actual)
        if not picture:
            return []
        has_labels = frame.labels is not None and self.task.metric(expected, frame.labels) is not None
        pictures = self.task.with_labels(picture, sample, frame.labels) if has_labels else [picture]
        return [each.model_copy(update={"frame": frame.name}) for each in pictures]

    def _has_fault(self) -> bool:
        return any(tally.fault for tally in self.tallies.values())

    def _summarize(self) -> None:
        strict = STRICT[self.check.precision] if self.strict is None else self.strict
        factor = rounding_factor(self.check)
        self.check.outputs = {name: tally.difference(strict, factor) for name, tally in self.tallies.items()}


def rounded_references(predict: Predictor, precision: str) -> list[Reference]:
    """The draws that `Comparison.explain` takes. Each runs only when it is first asked for a frame."""
    from stagecast.verify.rounding import rounded_runs

    return [Reference(run) for run in rounded_runs(predict, precision)]


def _error_of(matched: Matched) -> float:
    """The task's measure of a frame, or else the largest difference as a share of its output's magnitude."""
    errors = [matched.badness]
    for _, pair in paired_tensors(matched.reference, matched.test):
        if isinstance(pair, str):
            continue
        reference, test = pair
        if kind_of(reference.dtype) == "float" and reference.any():
            share = float(abs(test - reference).max() / abs(reference).max())
            if math.isfinite(share):
                errors.append(share)
    return max(errors)


def _add(tallies: dict[str, Tally], matched: Matched, frame: Frame) -> None:
    for name, pair in [*matched.faults.items(), *paired_tensors(matched.reference, matched.test)]:
        tally = tallies.setdefault(name, Tally(name))
        if isinstance(pair, str):
            tally.add_fault(pair, frame.name)
        else:
            tally.add(*pair, frame.name)


@contextmanager
def _naming(frame: Frame) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        vars(error).setdefault("__notes__", []).append(frame.name)  # Python 3.10 has no add_note
        raise
