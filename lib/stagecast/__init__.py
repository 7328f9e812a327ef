"""From a multi-stage PyTorch checkpoint to verified TensorRT engines."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from stagecast.errors import StagecastError
from stagecast.model.stages import (
    Backend,
    BoxSelection,
    Capacity,
    GraphStage,
    Padded,
    StageContext,
    TorchStage,
    artifact_path,
    validate_stages,
)

if TYPE_CHECKING:
    from stagecast.cli.deploy import deploy
    from stagecast.runtime.loading import load
    from stagecast.verify.measurements import Figure, Gate
    from stagecast.verify.picture import Picture, Stroke
    from stagecast.verify.task import Matched, Task

# Otherwise ONNX Runtime reports its sessions to Microsoft, from a thread that it starts when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# These need torch or pydantic, which the command line must not pay for.
_IMPORTED_LATER = {
    "deploy": "stagecast.cli.deploy",
    "load": "stagecast.runtime.loading",
    "Figure": "stagecast.verify.measurements",
    "Gate": "stagecast.verify.measurements",
    "Picture": "stagecast.verify.picture",
    "Stroke": "stagecast.verify.picture",
    "Matched": "stagecast.verify.task",
    "Task": "stagecast.verify.task",
}

__all__ = [
    "Backend",
    "BoxSelection",
    "Capacity",
    "Figure",
    "Gate",
    "GraphStage",
    "Matched",
    "Padded",
    "Picture",
    "StageContext",
    "StagecastError",
    "Stroke",
    "Task",
    "TorchStage",
    "artifact_path",
    "deploy",
    "load",
    "snakefile",
    "validate_stages",
]


def snakefile() -> str:
    """The path of the packaged workflow's Snakefile, to use as a Snakemake `module` in a workflow of your own."""
    from stagecast.provenance import packaged_project

    return str(packaged_project() / "Snakefile")


def __getattr__(name: str) -> Any:
    if name in _IMPORTED_LATER:
        return getattr(importlib.import_module(_IMPORTED_LATER[name]), name)
    raise AttributeError(f"module 'stagecast' has no attribute {name!r}")
