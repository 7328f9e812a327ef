"""What a model declares: its stages, their limits, and the form of its predictions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stagecast.errors import DeclarationError, MissingNameError, choices

if TYPE_CHECKING:
    import onnx
    import torch

# Model and stage names become file names and Snakemake wildcards.
NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.+\-]*"


class StrEnum(str, Enum):
    """Python 3.10 has none."""

    __str__ = str.__str__


class Backend(StrEnum):
    PYTORCH = "pytorch"
    ONNX = "onnx"
    TENSORRT = "tensorrt"


class StageContext(dict[str, Any]):
    """Names to tensors: the sample's own entries, then whatever each stage writes."""

    reader = ""

    def __missing__(self, name: str) -> Any:
        raise unwritten_name(self.reader, name, self)


def unwritten_name(stage: str, name: str, written: Iterable[str]) -> MissingNameError:
    return MissingNameError(
        f"stage '{stage}' reads '{name}' before anything wrote it. {choices(name, written)} "
        "Return it from an earlier stage, or add it to the sample."
    )


@dataclass(frozen=True)
class Capacity:
    """The most that a dynamic axis may hold.

    Glue that pads the axis to a fixed size names, as `count`, the context entry with the true size.
    `min` and `opt` are the profile's other two sizes, where the frames must not decide them.
    """

    limit: int
    count: str | None = None
    min: int | None = None
    opt: int | None = None


@dataclass(frozen=True)
class TorchStage:
    """Glue that runs in PyTorch on every backend: `fn(context) -> {name: value}`."""

    name: str
    fn: Callable[[StageContext], Mapping[str, Any]]

    def __post_init__(self) -> None:
        check_name(self.name)
        if not callable(self.fn):
            raise DeclarationError(f"stage '{self.name}': fn must be a function of the context.")


@dataclass(frozen=True)
class GraphStage:
    """One exportable subgraph: one ONNX file and one engine. See docs/models.md for the fields."""

    name: str
    module: torch.nn.Module
    inputs: Sequence[str]
    outputs: Sequence[str]
    output_fields: Sequence[tuple[str, str]] = ()
    torch_fallback_backends: Sequence[Backend | str] = ()
    onnx_dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    onnx_transforms: Sequence[Callable[[onnx.ModelProto], onnx.ModelProto]] = ()
    capacities: Mapping[str, Capacity] = field(default_factory=dict)
    caveats: Mapping[str, str] = field(default_factory=dict)
    half_borders: Sequence[str] = ()
    channels_last: Sequence[str] = ()
    half_operators: Sequence[str] = ()
    unordered_by: str | None = None
    accelerated: torch.nn.Module | None = None
    loaded_by: str | None = None
    trims_padding: bool = False

    def __post_init__(self) -> None:
        check_name(self.name)
        for role, names in (("inputs", self.inputs), ("outputs", self.outputs)):
            if isinstance(names, str):
                raise self._error(f"{role} is a string. Write {role}=({names!r},), with the comma.")
            if not names:
                raise self._error(f"{role} is empty. Name at least one tensor.")
        borders = [*self.inputs, *self.outputs]
        if repeated := _repeated(borders):
            raise self._error(f"'{repeated[0]}' names two of its tensors. ONNX needs distinct names.")
        if any(isinstance(pair, str) or len(pair) != 2 for pair in self.output_fields):
            raise self._error('output_fields holds (output, key) pairs, as in (("logits", "scores"),).')
        if repeated := _repeated(key for _, key in self.output_fields):
            raise self._error(f"output_fields gives the key '{repeated[0]}' twice. Rename one.")

        axes = {name for named in self.onnx_dynamic_axes.values() for name in named.values()}
        self._check_among("output_fields", dict(self.output_fields), "an output", self.outputs)
        self._check_among("caveats", self.caveats, "an output", self.outputs)
        self._check_among("unordered_by", filter(None, [self.unordered_by]), "an output", self.outputs)
        self._check_among("capacities", self.capacities, "a dynamic axis", axes)
        self._check_among("torch_fallback_backends", self.torch_fallback_backends, "a backend", Backend)
        for option in ("onnx_dynamic_axes", "half_borders", "channels_last"):
            self._check_among(option, getattr(self, option), "an input or output", borders)
        if unexplained := [name for name, reason in self.caveats.items() if not reason.strip()]:
            raise self._error(f"the caveat for '{unexplained[0]}' is empty. Say why it cannot be compared.")

    def name_outputs(self, returned: Any) -> dict[str, Any]:
        """What the module returned, under the declared output names."""
        if isinstance(returned, Mapping):
            self._check_among("outputs", self.outputs, "a key that the module returned", returned)
            return {name: returned[name] for name in self.outputs}
        values = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(values) != len(self.outputs):
            raise self._error(
                f"its module returned {len(values)} outputs, but it declares {len(self.outputs)} "
                f"({', '.join(self.outputs)}). Give one name for each returned tensor, in order."
            )
        return dict(zip(self.outputs, values, strict=True))

    def _check_among(self, option: str, names: Iterable[str], kind: str, valid: Iterable[str]) -> None:
        known = list(valid)
        for name in names:
            if name not in known:
                raise self._error(f"{option} names '{name}', which is not {kind}. {choices(name, known)}")

    def _error(self, problem: str) -> DeclarationError:
        return DeclarationError(f"stage '{self.name}': {problem}")


Stage = GraphStage | TorchStage


class Padded(NamedTuple):
    """Predictions of a fixed shape, of which the first `rows` (a tensor on the device) are real.

    Returning this from `assemble_predictions` leaves the cut to the host, so that decoding needs no
    synchronization and can be part of a CUDA graph.
    """

    tensors: Mapping[str, torch.Tensor]
    rows: torch.Tensor

    def trimmed(self) -> dict[str, torch.Tensor]:
        rows = int(self.rows)
        return {name: tensor[:rows] for name, tensor in self.tensors.items()}


@dataclass(frozen=True)
class BoxSelection:
    """The cuts that a detector makes, so that verification can tell a tie from a lost box."""

    score_threshold: float = 0.0
    max_boxes: int | None = None
    rival_distance: float = 0.0  # how near a box must be to suppress another, in the task's measure
    two_stage: bool = False  # its boxes are refined from proposals, among which there are ties that nobody sees


def class_names(model: object) -> list[str]:
    classes = getattr(model, "classes", ())  # other models have a count by this name
    return [str(name) for name in classes] if isinstance(classes, Sequence) else []


def graph_stages(stages: Iterable[Stage]) -> list[GraphStage]:
    return [stage for stage in stages if isinstance(stage, GraphStage)]


def validate_stages(stages: Iterable[Stage], available: Iterable[str] | None = None) -> tuple[Stage, ...]:
    """Check a stage list; `available` holds the sample's names, where they are known.

    A TorchStage does not declare what it writes, so reads after one are checked when they happen.
    """
    stages = tuple(stages)
    for position, stage in enumerate(stages):
        if not isinstance(stage, Stage):
            raise DeclarationError(
                f"stage {position} is a {type(stage).__name__}. Wrap it in a GraphStage or a TorchStage."
            )
    # Case is ignored because some file systems ignore it.
    if repeated := _repeated(stage.name.lower() for stage in stages):
        raise DeclarationError(f"duplicate stage name '{repeated[0]}'. Give each stage its own name.")
    graphs = graph_stages(stages)
    if not graphs:
        raise DeclarationError(
            f"there is no GraphStage among the stages ({', '.join(stage.name for stage in stages)}), so "
            "there is nothing to export. Declare the network itself as a GraphStage."
        )
    for graph in graphs[:-1]:
        if graph.output_fields:
            raise DeclarationError(
                f"stage '{graph.name}' has output_fields, but only the last graph may. "
                f"Move them to '{graphs[-1].name}'."
            )
    if available is not None:
        written = set(available)
        for stage in stages:
            if isinstance(stage, TorchStage):
                break
            if missing := [name for name in stage.inputs if name not in written]:
                raise unwritten_name(stage.name, missing[0], written)
            written.update(stage.outputs)
    return stages


def artifact_path(directory: str | Path, stage: str | GraphStage, backend: Backend | str) -> Path:
    """Where a backend's file for a stage lies within `directory`."""
    name = stage if isinstance(stage, str) else stage.name
    if Backend(backend) is Backend.PYTORCH:
        raise DeclarationError(f"stage '{name}': the pytorch backend runs the module and has no artifact.")
    return Path(directory) / f"{name}.{'onnx' if backend == Backend.ONNX else 'engine'}"


def check_name(name: str, kind: str = "stage") -> None:
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise DeclarationError(
            f"{kind} name {name!r} cannot be a file name. Use letters, digits, '_', '-', '+' and '.'."
        )


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
