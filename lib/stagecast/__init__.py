"""From a multi-stage PyTorch checkpoint to verified TensorRT engines."""

from __future__ import annotations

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
    from stagecast.runtime.loading import load

__all__ = [
    "Backend",
    "BoxSelection",
    "Capacity",
    "GraphStage",
    "Padded",
    "StageContext",
    "StagecastError",
    "TorchStage",
    "artifact_path",
    "load",
    "snakefile",
    "validate_stages",
]


def snakefile() -> str:
    """The packaged workflow, for a Snakemake `module`."""
    from stagecast.provenance import packaged_project

    return str(packaged_project() / "Snakefile")


def __getattr__(name: str) -> Any:
    # `load` needs torch, which the Snakefile and the command line must not pay for.
    if name == "load":
        from stagecast.runtime.loading import load

        return load
    raise AttributeError(f"module 'stagecast' has no attribute {name!r}")
