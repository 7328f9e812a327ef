"""Settings that a step shares with another, or with the code that does its work."""

from __future__ import annotations

from pydantic import BaseModel

from stagecast.model.config import (
    QUANTIZED,
    Checkpoint,
    Data,
    Factory,
    Onnx,
    Quantization,
    ShapeRange,
    StageOptions,
    Verification,
)
from stagecast.workflow.step import Builder, ConfiguredModel, Machine, Step


class PrecisionSettings(BaseModel):
    """How one stage's export becomes the graph that ships."""

    name: str
    rewrites: bool = False
    keep_fp32: list[str] = []
    unquantized: list[str] = []
    quantization: Quantization | None = None

    @classmethod
    def of(cls, model: ConfiguredModel, precision: str, stage: str) -> PrecisionSettings:
        """Only the options that the precision uses are set, so that a change to another one rebuilds nothing."""
        name = model.config.stage_precision(stage, precision)
        options = model.config.stage(stage)
        if name == "fp32":
            return cls(name=name)
        half = cls(name=name, rewrites=model.config.onnx.rewrites, keep_fp32=options.keep_fp32)
        if name not in QUANTIZED:
            return half
        calibration = Quantization(**model.config.quantization.model_dump(exclude={"search_frames"}))
        return half.model_copy(update={"unquantized": options.unquantized, "quantization": calibration})


class EngineSettings(Builder):
    workspace_size: int
    input_shapes: dict[str, ShapeRange]

    @classmethod
    def of(cls, model: ConfiguredModel, stage: str) -> EngineSettings:
        return cls(
            **dict(model.builder),
            workspace_size=int(model.config.tensorrt.workspace_size),
            input_shapes=model.config.stage(stage).input_shapes,
        )


class TrialSettings(BaseModel):
    """For an engine that is built only to be timed."""

    precision: PrecisionSettings
    engine: EngineSettings

    @classmethod
    def of(cls, model: ConfiguredModel, precision: str, stage: str) -> TrialSettings:
        return cls(precision=PrecisionSettings.of(model, precision, stage), engine=EngineSettings.of(model, stage))


class SearchSettings(Step):
    machine: Machine
    data: Data
    verification: Verification
    quantization: Quantization
    stages: dict[str, TrialSettings]
    other_stages: TrialSettings  # for those that config does not mention

    def stage(self, name: str) -> TrialSettings:
        return self.stages.get(name, self.other_stages)


class PlanSettings(Step):
    model: Factory
    checkpoint: Checkpoint
    data: Data
    task: Factory | None
    metric: Factory | None
    quantization_frames: int
    stages: dict[str, StageOptions]  # only the overrides that change a stage's declaration
    graphs: list[str] | None  # the modules that config chooses
    profiled: list[str]  # the stages whose shapes config gives
    onnx: Onnx  # for trying the graphs that are found
