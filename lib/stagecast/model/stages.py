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
    """As `enum.StrEnum`, which Python 3.10 lacks."""

    __str__ = str.__str__


class Backend(StrEnum):
    """What runs a model's graphs: the modules themselves, ONNX Runtime, or TensorRT. The plain string serves too."""

    PYTORCH = "pytorch"
    ONNX = "onnx"
    TENSORRT = "tensorrt"


class StageContext(dict[str, Any]):
    """The dict that stages read and write. It starts with the sample's entries, and each stage adds its results.

    Reading a name that nothing wrote raises `MissingNameError`, a `KeyError` that names the stage.
    """

    reader = ""  # the name of the running stage, for that error

    def __missing__(self, name: str) -> Any:
        raise unwritten_name(self.reader, name, self)


def unwritten_name(stage: str, name: str, written: Iterable[str]) -> MissingNameError:
    return MissingNameError(
        f"stage '{stage}' reads '{name}' before anything wrote it. {choices(name, written)} "
        "Return it from an earlier stage, or add it to the sample."
    )


@dataclass(frozen=True)
class Capacity:
    """The most that a dynamic axis may hold. A frame that exceeds it is an error on every backend.

    Args:
        limit: The largest size, which is also the largest in the engine's profile.
        count: If glue pads the axis to a fixed size, the name of the context's entry with the true size.
        min: The smallest size in the profile, where the frames must not decide it.
        opt: The size that the engine is tuned for, where the frames must not decide it.
    """

    limit: int
    count: str | None = None
    min: int | None = None
    opt: int | None = None


@dataclass(frozen=True)
class TorchStage:
    """Glue between graphs, which runs in PyTorch on every backend.

    Args:
        name: Letters, digits, `_`, `-`, `+` and `.`.
        fn: Takes the `StageContext`, and returns the entries to add to it as `{name: value}`.

    Raises:
        DeclarationError: The name cannot be a file name, or `fn` is not callable.
    """

    name: str
    fn: Callable[[StageContext], Mapping[str, Any]]

    def __post_init__(self) -> None:
        check_name(self.name)
        if not callable(self.fn):
            raise DeclarationError(f"stage '{self.name}': fn must be a function of the context.")


@dataclass(frozen=True)
class GraphStage:
    """A part of a model that becomes one ONNX file and one engine.

    Args:
        name: Letters, digits, `_`, `-`, `+` and `.`. The files are named after it.
        module: Takes the inputs by position, and returns a tensor, a tuple or a dict.
        inputs: The entries that it reads from the context. They are the ONNX names too.
        outputs: The entries that it writes, in the order in which the module returns them.
        output_fields: Only on the last graph: `(output, key)` pairs, the keys under which predictions get its outputs.
        torch_fallback_backends: Backends that cannot run this graph. There PyTorch does, and the report says so.
        onnx_dynamic_axes: `{tensor: {axis: name}}`. Axes with one name have one size and one range.
        onnx_transforms: Functions from an ONNX model to an ONNX model, run in order before the precision pass.
        capacities: `{axis name: Capacity}`, the most that each dynamic axis may hold.
        caveats: `{output: reason}` for outputs that cannot be compared. The report gives the reason.
        half_borders: Inputs and outputs that may be in the graph's half precision. The others stay in fp32.
        channels_last: Inputs and outputs that the files hold as `[N, ..., C]`. Glue still sees `[N, C, ...]`.
        half_operators: Custom operators whose float tensors may all be fp16. The others stay in fp32.
        unordered_by: If the outputs' last axis has no fixed order, the output that identifies each entry.
        accelerated: A hand-tuned module with the same inputs and outputs, which may run in place of the engine.
        loaded_by: The name of another program that loads the engine. Config may then change no type or shape.
        trims_padding: On a GPU, cut each padded axis to its capacity's `count` before the engine runs.

    Raises:
        DeclarationError: A name is not valid or is repeated, or a field names something that the stage lacks.
    """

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
        tensors = [*self.inputs, *self.outputs]
        if repeated := _repeated(tensors):
            raise self._error(f"'{repeated[0]}' names two of its tensors. ONNX needs distinct names.")
        if any(isinstance(pair, str) or len(pair) != 2 for pair in self.output_fields):
            raise self._error('output_fields holds (output, key) pairs, as in (("logits", "scores"),).')
        if repeated := _repeated(key for _, key in self.output_fields):
            raise self._error(f"output_fields gives the key '{repeated[0]}' twice. Rename one.")

        axes = {name for named in self.onnx_dynamic_axes.values() for name in named.values()}
        self._check_among("output_fields", dict(self.output_fields), "an output", self.outputs)
        self._check_among("caveats", self.caveats, "an output", self.outputs)
        if self.unordered_by:
            self._check_among("unordered_by", [self.unordered_by], "an output", self.outputs)
        self._check_among("capacities", self.capacities, "a dynamic axis", axes)
        self._check_among("torch_fallback_backends", self.torch_fallback_backends, "a backend", Backend)
        for option in ("onnx_dynamic_axes", "half_borders", "channels_last"):
            self._check_among(option, getattr(self, option), "an input or output", tensors)
        if unexplained := [name for name, reason in self.caveats.items() if not reason.strip()]:
            raise self._error(f"the caveat for '{unexplained[0]}' is empty. Say why it cannot be compared.")

    def name_outputs(self, returned: Any) -> dict[str, Any]:
        """What the module returned, under the declared output names. Raises DeclarationError if they do not fit."""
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
    """Predictions of a fixed shape, of which only the first rows are real.

    Return this from `assemble_predictions` to have the rows cut on the host. Decoding then never waits for the device,
    and can be part of a CUDA graph.

    Args:
        tensors: The predictions by name, each with its rows on the first axis.
        rows: How many rows are real, as a tensor on the same device.
    """

    tensors: Mapping[str, torch.Tensor]
    rows: torch.Tensor

    def trimmed(self) -> dict[str, torch.Tensor]:
        """The predictions without their padding. It waits for the device."""
        rows = int(self.rows)
        return {name: tensor[:rows] for name, tensor in self.tensors.items()}


@dataclass(frozen=True)
class BoxSelection:
    """The cuts that a detector makes, to be given as the model's attribute `box_selection`.

    Rounding can move a box across a cut. Verification needs the cuts to tell such a tie from a lost box.

    Args:
        score_threshold: The score below which a box is dropped.
        max_boxes: The most boxes that are kept, if there is a limit.
        rival_distance: How near a box must be to suppress another, in the task's measure of distance.
        two_stage: Whether boxes are refined from proposals, whose ties the predictions do not show.
    """

    score_threshold: float = 0.0
    max_boxes: int | None = None
    rival_distance: float = 0.0  # how near a box must be to suppress another, in the task's measure
    two_stage: bool = False  # its boxes are refined from proposals, among which there are ties that nobody sees


class InferredNames(list[str]):
    """Class names that a model brought along, and that its user did not choose to match a dataset's."""


def class_names(model: object) -> list[str]:
    """The model's `classes`, or else the `config.id2label` that a model of `transformers` has."""
    classes = getattr(model, "classes", ())  # other models have a count by this name
    if isinstance(classes, Sequence) and classes:
        return [str(name) for name in classes]
    by_number = getattr(getattr(model, "config", None), "id2label", None)
    if not isinstance(by_number, Mapping):
        return []
    if all(name == f"LABEL_{number}" for number, name in by_number.items()):  # its placeholders
        return []
    names = {int(number): str(name) for number, name in by_number.items()}
    return InferredNames(names.get(number, str(number)) for number in range(max(names) + 1))


def graph_stages(stages: Iterable[Stage]) -> list[GraphStage]:
    return [stage for stage in stages if isinstance(stage, GraphStage)]


def validate_stages(stages: Iterable[Stage], available: Iterable[str] | None = None) -> tuple[Stage, ...]:
    """Check that a list of stages can run in its order, and return it as a tuple.

    Args:
        stages: What `build_stages()` returns.
        available: The names in a sample. If given, each graph's inputs must be written before it, as far as the first
            TorchStage. That does not declare what it writes, so later reads are checked when they happen.

    Raises:
        DeclarationError: An item is no stage, two have one name, there is no graph, a graph before the last has
            `output_fields`, or a graph reads a name that nothing wrote.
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
    """The path of a stage's ONNX file or engine. The file need not exist.

    Args:
        directory: The folder that holds the backend's files.
        stage: A graph, or its name.
        backend: `onnx` or `tensorrt`.

    Raises:
        DeclarationError: The backend is `pytorch`, which has no file.
        ValueError: There is no such backend.
    """
    name = stage if isinstance(stage, str) else stage.name
    if Backend(backend) is Backend.PYTORCH:
        raise DeclarationError(f"stage '{name}': the pytorch backend runs the module and has no artifact.")
    suffix = "onnx" if backend == Backend.ONNX else "engine"
    return Path(directory) / f"{name}.{suffix}"


def check_name(name: str, kind: str = "stage") -> None:
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise DeclarationError(
            f"{kind} name {name!r} cannot be a file name. Use letters, digits, '_', '-', '+' and '.'."
        )


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
