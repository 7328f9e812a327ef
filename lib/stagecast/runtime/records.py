"""What one step tells the next, as JSON. docs/results.md describes the files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from typing_extensions import Self

from stagecast.atomic import write_text
from stagecast.errors import ArtifactError
from stagecast.hashing import digest
from stagecast.model.config import QUANTIZED, Factory, ShapeRange, StageOptions
from stagecast.model.dependencies import Dependencies
from stagecast.model.found import FoundGraph
from stagecast.model.stages import Backend, Capacity
from stagecast.runtime.backends.signature import Profile, Signature, resolve_profile
from stagecast.runtime.backends.target import Target


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)
    format_version: Literal[1, 2] = 2

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            raise ArtifactError(f"{path} is missing. Run the workflow to make it.") from None
        except ValidationError as error:
            if any(problem["loc"] == ("format_version",) for problem in error.errors()):
                raise ArtifactError(f"{path} was written by a newer stagecast. Upgrade this one.") from None
            raise ArtifactError(f"{path} is damaged. Run the workflow again to repair it.") from error

    def write(self, path: Path) -> None:
        write_text(path, self.as_text())

    def as_text(self) -> str:
        return json.dumps(self.model_dump(mode="json"), indent=1, allow_nan=False) + "\n"


class GraphPlan(Record):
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
    trained_ranges: dict[str, float] | None = None  # by module, from a checkpoint that QAT wrote
    found: FoundGraph | None = None  # the calls that it stands for, where the model declares no stages
    seen_ends: list[str] = []  # of "min" and "max": those that get no headroom, since the module refuses it
    loaded_by: str | None = None  # another program that loads the graph, and dictates its inputs, outputs and profile

    def profile(self, configured: Mapping[str, ShapeRange]) -> Profile:
        return resolve_profile(self.inputs, self.shapes_seen, self.capacities, configured, self.seen_ends)


class Plan(Record):
    """stages.json: all that planning needs to know of a model, so that it need not import it."""

    stages: list[str]
    graphs: dict[str, GraphPlan]
    predictions: list[str]
    caveats: dict[str, str]
    task: Factory | None = None
    gates: list[str] = []  # the names that config's `agreement` may have
    frames: dict[str, list[int]]
    notes: list[str]
    glue: list[str] = []  # where graphs were found: their share of the arithmetic, and why the rest is in none
    quantization_frames: list[int] = []  # recorded for 8 bits, in addition to the calibration frames
    is_converted: bool  # the checkpoint's names or layouts were changed to fit
    bundle_files: dict[str, str]
    bundle_tasks: dict[str, Factory] = {}  # for graphs whose outputs `stagecast verify` must decode to compare
    code: Dependencies
    data: Dependencies
    checkpoint: Dependencies = Dependencies()
    sources: dict[str, str] = {}  # the `file:line` of each graph's `forward`, and of the whole pipeline's


class PlacedLayer(BaseModel):
    """A convolution or a Linear layer of a quantized graph."""

    name: str
    operator: str
    precision: str
    reason: str  # why it is not quantized
    multiplications: float  # in a calibration frame


def quantized_share(layers: Iterable[PlacedLayer]) -> float:
    """The share of the multiplications that quantized layers do."""
    layers = list(layers)
    quantized = sum(layer.multiplications for layer in layers if not layer.reason)
    total = sum(layer.multiplications for layer in layers)
    return quantized / max(total, 1)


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
    weights: str = ""  # a hash of the module's, which the ONNX file states too
    rewrites: dict[str, int]
    islands: dict[str, list[str]] = {}
    layers: list[PlacedLayer] = []
    notes: list[str] = []
    files: dict[str, str] = {}  # the hashes of the graph and of its external weights, by name


class BuildRecord(Record):
    """Beside each engine, or in its place."""

    status: Literal["built", "needs_plugin", "fallback", "failed"]
    reason: str = ""
    profile: Profile = {}
    machine: dict[str, Any] = {}
    support_warning: str | None = None
    engine: str | None = None  # its hash


class Tuning(Record):
    """The result of running a variant on its card: the stages whose accelerated modules are used, and stored files."""

    accelerated: list[str] = []
    files: dict[str, str] = {}  # the hashes of those beside it, by name
    notes: list[str] = []


class DeployedGraph(BaseModel):
    graph: GraphRecord
    build: BuildRecord
    accelerated: bool

    @property
    def may_be_accelerated(self) -> bool:
        """Unless config says so, a module replaces only an engine that it can be timed against, and not in 8 bits."""
        return self.build.status == "built" and self.graph.precision not in QUANTIZED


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
    checkpoint: Dependencies = Dependencies()
    planned: str = ""  # a hash of the model as it was planned: its code, and what that computed
    found: dict[str, FoundGraph] = {}
    only_graph: GraphPlan | None = None  # if it is the whole pipeline, which then needs none of the model
    is_sequence: bool = False
    provenance: dict[str, Any]

    def needs_model(self, backend: Backend) -> bool:
        is_accelerated = any(graph.accelerated for graph in self.graphs.values())
        return backend is Backend.PYTORCH or self.only_graph is None or is_accelerated

    def identity(self) -> str:
        """A hash of all that decides what `load` computes, wherever the files lie."""
        content = self.model_dump(mode="json", include={"target", "factory", "cuda_graphs", "planned"})
        accelerated = {name: graph.accelerated for name, graph in self.graphs.items()}
        return digest([content, accelerated, by_name(self.files)])


def by_name(files: Mapping[str, str]) -> dict[str, str]:
    return {Path(path).name: content for path, content in files.items()}
