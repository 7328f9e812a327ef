"""A task says how one kind of prediction is compared, scored and drawn. docs/tasks.md shows how to write one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagecast.errors import ConfigError
from stagecast.model import extensions, import_paths
from stagecast.model.config import Factory
from stagecast.model.stages import class_names
from stagecast.verify.measurements import Figure, Gate
from stagecast.verify.metric import Metric
from stagecast.verify.picture import Picture
from stagecast.verify.segmentation_metric import SegmentationMetric

Predictions = Mapping[str, Any]


@dataclass(frozen=True)
class Matched:
    """One frame's two predictions, as a task has lined them up."""

    reference: Predictions  # these two are compared value by value
    test: Predictions
    kept: Any = None  # what `figures` needs of this frame
    badness: float = 0.0  # the worst frames are drawn
    faults: Mapping[str, str] = field(default_factory=dict)  # by prediction, what no gate can excuse


class Task:
    """Predictions that are plain tensors. Subclasses override what they know better."""

    gates: Sequence[Gate] = ()

    def __init__(self, model: object = None) -> None:
        self.classes = class_names(model)

    @classmethod
    def recognizes(cls, sample: Predictions, predictions: Predictions) -> bool:
        """Whether a model that names no task has this one."""
        return cls is Task

    def match(self, sample: Predictions, reference: Predictions, test: Predictions) -> Matched:
        return Matched(reference, test)

    def figures(self, kept: Sequence[Any]) -> list[Figure]:
        """What is held to the task's gates, from each frame's `Matched.kept`."""
        return []

    def metric(self, predictions: Predictions, labels: Any) -> Metric | None:
        """A new, empty metric that can score such predictions against such labels, if there is one."""
        if "labels" in predictions and getattr(labels, "shape", None) == predictions["labels"].shape:
            return SegmentationMetric(self.classes)
        return None

    def draw(self, sample: Predictions, predictions: Predictions, test: Predictions | None = None) -> Picture | None:
        """With `test`, `predictions` are the reference's."""
        return None

    def listing(self, predictions: Predictions) -> list[dict[str, Any]] | None:
        """The predictions as rows for a JSON file, where that suits them better than arrays."""
        return None

    def class_name(self, label: int) -> str | int:
        return self.classes[label] if 0 <= label < len(self.classes) else label


def recognized_task(sample: Predictions, predictions: Predictions, project: Path) -> Factory:
    paths = extensions.tasks().values()
    return Factory(target=next(p for p in paths if import_paths.resolve(p, project).recognizes(sample, predictions)))


def build_task(factory: Factory, model: object, project: Path) -> Task:
    task = import_paths.call(factory.target, {"model": model, **factory.args}, project)
    if not isinstance(task, Task):
        raise ConfigError(f"task: '{factory.target}' gave a {type(task).__name__}. Derive it from stagecast.Task.")
    return task


def shipped_gates(project: Path) -> list[Gate]:
    return [gate for path in extensions.tasks().values() for gate in import_paths.resolve(path, project).gates]
