"""Every config key. docs/configuration.md is the reference."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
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
from stagecast.model.stages import Backend

GraphPrecision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
Precision = Literal[GraphPrecision, "auto"]
PRECISIONS: tuple[str, ...] = get_args(Precision)
AUTO = "auto"
WHOLE_MODEL_PATH = "."  # in `graphs`
QUANTIZED = ("int8", "fp8", AUTO)
ImportPath = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]
Limit = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]


def float_precision(precision: str) -> str:
    """The type of whatever is not quantized."""
    return "fp16" if precision in QUANTIZED else precision


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        value = cls.expand({} if value is None else value)
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKey(str(key), choices(key, cls.model_fields))
        return value

    @classmethod
    def expand(cls, value: Any) -> Any:
        """The long form of a section that has a shorthand."""
        return value


class UnknownKey(ValueError):
    def __init__(self, key: str, advice: str) -> None:
        super().__init__(f"unknown key. {advice}")
        self.key = key


class Factory(Section):
    target: ImportPath
    args: dict[str, Any] = {}

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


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
            return value | {"rename": list(value["rename"].items())}  # their order counts, and settings are sorted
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


class Transform(Factory):
    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"target": value} if isinstance(value, str) else value


_READER_OPTIONS = [extension.reader_options for extension in extensions.extensions()]


class Source(Section, *_READER_OPTIONS):  # type: ignore[misc]
    """A sequence of samples: a function's result, or files in a known format."""

    target: ImportPath | None = None
    args: dict[str, Any] = {}
    format: Literal[tuple(extensions.readers())] | None = None  # type: ignore[valid-type]
    path: str | None = None
    annotations: str | None = None
    transform: Transform | None = None

    def modules(self) -> list[str]:
        """Those that hold its code."""
        reader = self.target or extensions.readers()[str(self.format)]
        return [reader.partition(":")[0], *([self.transform.module] if self.transform else [])]

    def reader_options(self) -> dict[str, Any]:
        names = {name for options in _READER_OPTIONS for name in options.model_fields}
        return self.model_dump(include=names, exclude_none=True)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.target and (self.format or self.path or self.reader_options()):
            raise ValueError("give either `target` with `args`, or `format` with `path`, not both")
        if not self.target and not (self.format and self.path):
            raise ValueError("give either `target` with `args`, or `format` with `path`")
        if self.annotations and self.format != extensions.IMAGES:
            raise ValueError(f"`annotations` is for `format: {extensions.IMAGES}`")
        return self


class Data(Section):
    """`all` is split between the parts that have no source of their own."""

    all: Source | None = None
    calibrate: Source | None = None
    verify: Source | None = None
    evaluate: Source | None = None
    calibration_frames: PositiveInt = 4
    verification_frames: PositiveInt = 8
    seed: NonNegativeInt = 0
    sequence: bool = False

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        for key in value.keys() - cls.model_fields.keys() - Source.model_fields.keys():
            raise UnknownKey(str(key), choices(key, {*cls.model_fields, *Source.model_fields}))
        source = {key: item for key, item in value.items() if key in Source.model_fields}
        rest = {key: item for key, item in value.items() if key not in source}
        if "transform" in source:  # files need it in every part, or the model would get them raw
            files = {key: item for key, item in rest.items() if isinstance(item, dict) and "format" in item}
            rest |= {key: {"transform": source["transform"]} | item for key, item in files.items()}
            source = source if len(source) > 1 or not files else {}
        if source and "all" in rest:
            raise ValueError("a source is given both directly and under `all`; keep one")
        return {**rest, "all": source} if source else rest

    def modules(self) -> list[str]:
        """Those that hold its sources' code."""
        sources = filter(None, [self.all, self.calibrate, self.verify, self.evaluate])
        return [module for source in sources for module in source.modules()]

    @model_validator(mode="after")
    def _has_frames(self) -> Self:
        if not self.all and not (self.calibrate and self.verify):
            raise ValueError("give `target`, or `format` and `path`, or both `calibrate` and `verify`")
        return self


class Onnx(Section):
    opset_version: Annotated[int, Field(ge=18)] = 19
    dynamo: bool = True
    rewrites: bool = True
    fuse_export_attention: bool = True


class TensorRT(Section):
    package: Literal["tensorrt", "tensorrt-rtx"] | None = None
    gpu: str | None = None
    slurm_gpu_model: Annotated[str, Field(pattern=r"^[\w.]+$")] | None = None
    workspace_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(4 << 30)
    plugin_libraries: list[str] = []
    cuda_graphs: bool = True
    tune: bool = False


class Quantization(Section):
    frames: PositiveInt = 32
    calibration: Literal["max", "percentile", "entropy", "mse"] = "max"
    percentile: Annotated[float, Field(gt=50, le=100)] = 99.99
    smoothquant: Annotated[float, Field(gt=0, le=1)] | None = None
    search_frames: PositiveInt = 48


class ShapeRange(Section):
    min: list[NonNegativeInt]
    opt: list[NonNegativeInt]
    max: list[NonNegativeInt]

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max must have the same number of axes")
        if any(not a <= b <= c for a, b, c in zip(self.min, self.opt, self.max, strict=True)):
            raise ValueError("every axis needs min <= opt <= max")
        return self


class StageOptions(Section):
    precision: GraphPrecision | None = None
    keep_fp32: list[str] = []
    unquantized: list[str] = []
    dynamic_axes: dict[str, dict[NonNegativeInt, str]] = {}
    input_shapes: dict[str, ShapeRange] = {}
    half_borders: list[str] | None = None
    channels_last: list[str] | None = None
    accelerated: bool | None = None  # None leaves it to tuning, and without that to the engine


class Tolerance(Section):
    """Floats may differ by `absolute` + `relative` x the reference's largest magnitude.

    With `on_average`, their mean difference is held to that instead. Integers and booleans must be
    equal, but for a share of `mismatch`.
    """

    absolute: Limit = 0.0
    relative: Limit = 0.0
    on_average: Limit | None = None
    mismatch: Share | None = None

    @model_validator(mode="after")
    def _one_measure(self) -> Self:
        if self.on_average is not None and (self.absolute or self.relative):
            raise ValueError("`on_average` takes the place of `absolute` and `relative`; keep one or the other")
        return self

    @classmethod
    def expand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Tolerance) else {"absolute": value}


DEFAULT = "default"


def _by_precision_and_output(value: Any) -> Any:
    """Every shorthand of `tolerance`, as {precision or default: {output or default: tolerance}}."""

    def by_output(item: Any) -> Any:
        is_single = not isinstance(item, dict) or item.keys() & Tolerance.model_fields.keys()
        return {DEFAULT: item} if is_single else item

    if not isinstance(value, dict):
        return {DEFAULT: by_output(value)}
    table = {key: by_output(item) for key, item in value.items() if key in PRECISIONS}
    rest = {key: item for key, item in value.items() if key not in PRECISIONS}
    shared = by_output(rest.pop(DEFAULT)) if DEFAULT in rest else {}
    return {**table, DEFAULT: shared | by_output(rest)}


class Endpoint(Section):
    backend: Backend
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cuda"

    def __str__(self) -> str:
        return f"{self.backend}/{self.device}"


class Scenario(Section):
    ref: Endpoint
    test: Endpoint

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.ref == self.test:
            raise ValueError("ref and test are the same, so this scenario could not fail")
        return self


class Verification(Section):
    tolerance: Annotated[dict[str, dict[str, Tolerance]], BeforeValidator(_by_precision_and_output)] = {}
    # By the names of the task's gates, which are known once the model has been planned.
    agreement: dict[str, Limit] = {}
    quantized_agreement: dict[str, Limit] = {}
    metric: Factory | None = None
    saved_predictions: str | None = None
    expected_metric: Limit | None = None
    max_metric_drop: Limit = 0.01
    scenarios: Annotated[list[Scenario], Field(min_length=1)] | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return value | {key: value.get(key) or {} for key in ("agreement", "quantized_agreement")}

    def agreement_for(self, precision: str) -> dict[str, float]:
        """What a user asks of every precision holds for 8 bits too."""
        return self.agreement | self.quantized_agreement if precision in QUANTIZED else self.agreement

    def tolerance_for(self, precision: str, *names: str) -> Tolerance | None:
        """The most specific tolerance that config gives an output that goes by any of `names`."""
        for name in (*names, DEFAULT):
            for row in (precision, DEFAULT):
                if name in self.tolerance.get(row, {}):
                    return self.tolerance[row][name]
        return None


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
        # An accelerated module has no 8-bit form, and its graph must compute what it does.
        return self.stage(name).precision or (float_precision(variant) if self.stage(name).accelerated else variant)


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
