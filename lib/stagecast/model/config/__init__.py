"""Every config key, as pydantic models. docs/configuration.md is the reference."""

from stagecast.model.config.building import Onnx, Quantization, ShapeRange, StageOptions, TensorRT
from stagecast.model.config.data import Data, Source, Transform
from stagecast.model.config.files import (
    WHOLE_MODEL_PATH,
    Checkpoint,
    Fit,
    ModelConfig,
    ProjectConfig,
    Tracking,
)
from stagecast.model.config.precisions import AUTO, PRECISIONS, QUANTIZED, float_precision
from stagecast.model.config.section import Factory, Section, UnknownKey
from stagecast.model.config.verification import DEFAULT, Endpoint, Scenario, Tolerance, Verification

__all__ = [
    "AUTO",
    "DEFAULT",
    "PRECISIONS",
    "QUANTIZED",
    "WHOLE_MODEL_PATH",
    "Checkpoint",
    "Data",
    "Endpoint",
    "Factory",
    "Fit",
    "ModelConfig",
    "Onnx",
    "ProjectConfig",
    "Quantization",
    "Scenario",
    "Section",
    "ShapeRange",
    "Source",
    "StageOptions",
    "TensorRT",
    "Tolerance",
    "Tracking",
    "Transform",
    "UnknownKey",
    "Verification",
    "float_precision",
]
