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
    """One frame's two predictions, as `Task.match` has lined them up.

    Args:
        reference, test: Mappings with the same names, which are compared value by value.
        kept: What `Task.figures` needs of this frame. It is kept for every frame, so it should be small.
        badness: How much the two sides differ, in any unit. The report draws the worst frames.
        faults: `{prediction: reason}` for differences that fail the check whatever the gates are.
    """

    reference: Predictions
    test: Predictions
    kept: Any = None
    badness: float = 0.0
    faults: Mapping[str, str] = field(default_factory=dict)


class Task:
    """How one kind of prediction is compared, scored and drawn. Derive from it, and override what differs.

    This base class compares all predictions value by value. An exception from a method fails the check that called it.

    Args:
        model: The model, of which this class reads `classes`. A subclass also gets config's `task.args`, by keyword.

    Attributes:
        gates: The `Gate`s of the task's figures. Config's `agreement` may set these by name.
    """

    gates: Sequence[Gate] = ()

    def __init__(self, model: object = None) -> None:
        self.classes = class_names(model)

    @classmethod
    def recognizes(cls, sample: Predictions, predictions: Predictions) -> bool:
        """Whether a model with such a sample and such predictions has this task. Asked if config names none."""
        return cls is Task

    def match(self, sample: Predictions, reference: Predictions, test: Predictions) -> Matched:
        """Line up one frame's predictions, for example by pairing boxes.

        Args:
            sample: The frame's inputs.
            reference: The predictions of the side that is trusted.
            test: Those of the side that is checked.
        """
        return Matched(reference, test)

    def figures(self, kept: Sequence[Any]) -> list[Figure]:
        """The figures to judge against the task's gates. `kept` has each frame's `Matched.kept` that is not None."""
        return []

    def metric(self, predictions: Predictions, labels: Any) -> Metric | None:
        """A new, empty metric that can score such predictions against such labels, if there is one."""
        if "labels" in predictions and getattr(labels, "shape", None) == predictions["labels"].shape:
            return SegmentationMetric(self.classes)
        return None

    def draw(self, sample: Predictions, predictions: Predictions, test: Predictions | None = None) -> Picture | None:
        """A picture of one frame, or None if the task draws none.

        Args:
            sample: The frame's inputs.
            predictions: What to draw. With `test`, they are the reference's.
            test: The other side's predictions, to show how they differ.
        """
        return None

    def with_labels(self, picture: Picture, sample: Predictions, labels: Any) -> list[Picture]:
        """`picture`, which `draw` gave, with the frame's `labels` drawn in it or in a second picture.

        It is called only if `metric` accepts the labels.
        """
        return [picture]

    def listing(self, predictions: Predictions) -> list[dict[str, Any]] | None:
        """The predictions as rows for a JSON file, where that suits them better than arrays."""
        return None

    def class_name(self, label: int) -> str | int:
        """The model's name for the class; or the label itself, if it has none."""
        return self.classes[label] if 0 <= label < len(self.classes) else label


def recognized_task(sample: Predictions, predictions: Predictions, project: Path) -> Factory:
    """The first shipped task that recognizes the model. The plain `Task` recognizes any."""
    paths = extensions.tasks().values()
    fitting = (path for path in paths if import_paths.resolve(path, project).recognizes(sample, predictions))
    return Factory(target=next(fitting))


def build_task(factory: Factory, model: object, project: Path) -> Task:
    task = import_paths.call(factory.target, {"model": model, **factory.args}, project)
    if not isinstance(task, Task):
        raise ConfigError(f"task: '{factory.target}' gave a {type(task).__name__}. Derive it from stagecast.Task.")
    return task


def shipped_gates(project: Path) -> list[Gate]:
    return [gate for path in extensions.tasks().values() for gate in import_paths.resolve(path, project).gates]
