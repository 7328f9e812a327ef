"""What one step tells the next, as JSON. docs/results.md describes the files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from stagecast.atomic import write_json
from stagecast.errors import ArtifactError
from stagecast.model.config import Factory, ShapeRange, StageOptions
from stagecast.model.dependencies import Dependencies
from stagecast.model.stages import BoxSelection, Capacity
from stagecast.runtime.backends.signature import Profile, Signature, resolve_profile
from stagecast.runtime.backends.target import Target


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)
    format_version: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            if any(problem["loc"] == ("format_version",) for problem in error.errors()):
                raise ArtifactError(f"{path} was written by a newer stagecast. Upgrade this one.") from None
            raise ArtifactError(f"{path} is damaged. Run the workflow again to repair it.") from error

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))


class GraphPlan(BaseModel):
    """A GraphStage's declaration with config's overrides, and what the frames showed of it."""

    inputs: dict[str, list[int | str]]
    outputs: list[str]
    output_fields: dict[str, str]
    dynamic_axes: dict[str, dict[int, str]]
    capacities: dict[str, Capacity]
    caveats: dict[str, str]
    fallback_backends: list[str]
    half_borders: list[str]
    channels_last: list[str]
    half_operators: list[str]
    unordered_by: str | None
    has_accelerated: bool
    shapes_seen: list[dict[str, list[int]]]
    input_types: dict[str, str]
    example: int  # the calibration frame that is traced
    weights: str  # content hashes, from here on
    calibration_frames: str
    verification_frames: str
    trained_ranges: dict[str, float] | None = None  # by module, from a checkpoint that QAT wrote

    def profile(self, configured: Mapping[str, Any]) -> Profile:
        """`configured` is config's `input_shapes`, parsed or as a step's settings hold it."""
        ranges = {name: ShapeRange.model_validate(given) for name, given in configured.items()}
        limits = {axis: capacity.limit for axis, capacity in self.capacities.items()}
        return resolve_profile(self.inputs, self.shapes_seen, limits, ranges)


class Plan(Record):
    """stages.json: all that planning needs to know of a model, so that it need not import it."""

    stages: list[str]
    graphs: dict[str, GraphPlan]
    predictions: list[str]
    caveats: dict[str, str]
    box_selection: BoxSelection
    classes: list[str] = []
    weights: str
    samples: str
    frames: dict[str, list[int]]
    notes: list[str]
    reuses_frames: bool = False  # those that calibrate also verify
    quantization_frames: list[int] = []  # beside those that calibrate
    quantization_inputs: dict[str, str] = {}  # each graph's, as a content hash
    is_converted: bool  # the checkpoint's names or layouts were changed to fit
    bundle_files: dict[str, str]
    code: Dependencies
    data: Dependencies
    metric_code: list[Dependencies]  # with the data's, whose modules it may share


class PlacedLayer(BaseModel):
    """A convolution or a Linear layer of a quantized graph."""

    name: str
    operator: str
    precision: str
    reason: str  # why it is not quantized
    multiplications: float  # in a calibration frame


def quantized_share(layers: Iterable[PlacedLayer]) -> float:
    sizes = [(layer.multiplications, not layer.reason) for layer in layers]
    return sum(size for size, is_quantized in sizes if is_quantized) / max(sum(size for size, _ in sizes), 1)


class Choice(BaseModel):
    """What the search gives one stage."""

    precision: str
    layers: list[str]
    left_out: dict[str, str]  # layer to reason
    notes: list[str]


class Search(Record):
    stages: dict[str, Choice]
    frames_used: list[int]  # of the evaluation set


class GraphRecord(Record):
    """Beside each ONNX file."""

    precision: str = "fp32"
    signature: Signature
    rewrites: dict[str, int]
    islands: dict[str, list[str]] = {}
    layers: list[PlacedLayer] = []
    notes: list[str] = []


class BuildRecord(Record):
    """Beside each engine, or in its place."""

    status: Literal["built", "needs_plugin", "fallback", "failed"]
    reason: str = ""
    profile: Profile = {}
    machine: dict[str, Any] = {}
    support_warning: str | None = None


class DeployedGraph(BaseModel):
    graph: GraphRecord
    build: BuildRecord
    accelerated: bool


class Manifest(Record):
    """What a variant is made of on one target. Paths start at the variant's folder."""

    model: str
    precision: str
    target: Target
    factory: Factory
    stage_options: dict[str, StageOptions]
    plugin_libraries: list[str]
    cuda_graphs: bool
    graphs: dict[str, DeployedGraph]
    project: str
    weights: str
    files: dict[str, str]  # path to content hash
    code: Dependencies
    provenance: dict[str, Any]

    def identity(self) -> dict[str, Any]:
        """All that decides what `load` computes."""
        return self.model_dump(mode="json", exclude={"provenance", "model", "project"})
