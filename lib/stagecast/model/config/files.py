"""The top level of the two kinds of file: a model's, and the project's."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from stagecast.errors import choices
from stagecast.model import extensions
from stagecast.model.config.building import Onnx, Quantization, StageOptions, TensorRT
from stagecast.model.config.data import Data, Source
from stagecast.model.config.precisions import AUTO, QUANTIZED, Precision, float_precision
from stagecast.model.config.section import Factory, ImportPath, Section
from stagecast.model.config.verification import Verification

WHOLE_MODEL_PATH = "."  # in `graphs`


class TaskChoice(Factory):
    @classmethod
    def expand(cls, value: Any) -> Any:
        """A task that comes with stagecast goes by its name, alone or as the `target`."""
        given = {"target": value} if isinstance(value, str) else value
        name = given.get("target") if isinstance(given, dict) else None
        if not isinstance(name, str) or ":" in name:
            return given
        if name not in extensions.tasks():
            raise ValueError(f"unknown task '{name}'. {choices(name, extensions.tasks())}")
        return given | {"target": extensions.tasks()[name]}


class Checkpoint(Section):
    path: str | None = None
    key: str | None = None
    convert: ImportPath | None = None
    rename: list[tuple[str, str | None]] = []
    seed: NonNegativeInt | None = None
    from_model: bool = False

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("rename"), dict):
            # The order of the patterns counts, and a mapping's keys would be sorted when the settings are stored.
            return value | {"rename": list(value["rename"].items())}
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if [self.path is not None, self.seed is not None, self.from_model].count(True) != 1:
            raise ValueError("give a file's path, {from_model: true} for the model's own weights, or {seed: N}")
        for pattern, replacement in self.rename:
            try:
                re.compile(pattern).sub(replacement or "", "")
            except re.error as error:
                raise ValueError(f"rename: '{pattern}': {error}") from None
        return self


class Fit(Section):
    data: Source | None = None
    steps: PositiveInt = 1000
    batch_size: PositiveInt = 2
    learning_rate: PositiveFloat = 3e-3
    qat_steps: PositiveInt = 300
    qat_learning_rate: PositiveFloat = 2e-5
    seed: NonNegativeInt = 0


class ModelConfig(Section):
    model: Factory
    checkpoint: Checkpoint
    data: Data
    graphs: Literal["auto"] | Annotated[list[str], Field(min_length=1)] = "auto"
    task: TaskChoice | None = None
    precisions: Annotated[list[Precision], Field(min_length=1)] = ["fp32", "fp16"]
    onnx: Onnx = Field(default_factory=Onnx)
    tensorrt: TensorRT = Field(default_factory=TensorRT)
    quantization: Quantization = Field(default_factory=Quantization)
    stages: dict[str, StageOptions] = {}
    verification: Verification = Field(default_factory=Verification)
    fit: Fit = Field(default_factory=Fit)

    @field_validator("precisions")
    @classmethod
    def _once_each(cls, precisions: list[Precision]) -> list[Precision]:
        return list(dict.fromkeys(precisions))

    @model_validator(mode="after")
    def _searchable(self) -> Self:
        if self.data.sequence and AUTO in self.precisions:
            raise ValueError("`auto` tries frames in any order, so it cannot serve a sequence. Use int8 or fp8")
        return self

    def stage(self, name: str) -> StageOptions:
        return self.stages.get(name) or StageOptions()

    def quantization_frames(self) -> int:
        """How many frames calibrate 8 bits; 0 if nothing is quantized."""
        precisions = {*self.precisions, *(options.precision for options in self.stages.values())}
        return 0 if precisions.isdisjoint(QUANTIZED) else self.quantization.frames

    def stage_precision(self, name: str, variant: str) -> str:
        """The precision of one stage in the variant of that name."""
        options = self.stage(name)
        if options.precision:
            return options.precision
        # An accelerated module has no 8-bit form, and its graph must compute what it does.
        return float_precision(variant) if options.accelerated else variant


class Tracking(Section):
    tracking_uri: str
    experiment: str = "stagecast"


class ProjectConfig(Section):
    select: Annotated[list[str], Field(min_length=1)] | None = None
    override: dict[str, Any] = {}
    store: str = ".stagecast/store"
    jobs_per_gpu: PositiveInt = 1
    evaluation_jobs: PositiveInt | None = None
    bundle_partial: bool = False
    mlflow: Tracking | None = None

    @field_validator("select", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        if isinstance(value, str | int):
            return [name.strip() for name in str(value).split(",") if name.strip()]
        return value
