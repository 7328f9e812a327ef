"""The sections that say how graphs are exported, quantized and built."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import (
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)
from typing_extensions import Self

from stagecast.model.config.precisions import GraphPrecision
from stagecast.model.config.section import Section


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
    tune: bool = True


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
