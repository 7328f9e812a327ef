"""A receipt says what a job wrote and why, so that damage and staleness show before a run starts."""

import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from stagecast.atomic import write_json
from stagecast.hashing import file_hash
from stagecast.model.dependencies import Dependencies
from stagecast.runtime.paths import INDEX_PAGE, MANIFEST, REPORT, SUMMARY, ModelPaths

_PROOF = (REPORT, MANIFEST, "benchmark.json", "evaluation.json", "checks/*gate")


class Receipt(BaseModel):
    step: str
    wildcards: dict[str, str]
    settings: dict[str, Any]
    files: dict[str, str]
    dependencies: list[Dependencies]  # what user code read, which no setting covers
    reused: bool
    retry: bool  # it records a failure that the machine may have caused

    def damaged(self) -> list[str]:
        return [name for name, known in self.files.items() if file_hash(Path(name)) != known]

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump())


def read_receipts(model: str) -> dict[Path, Receipt]:
    receipts = {}
    for path in sorted(ModelPaths(model).receipts.glob("*.json")):
        try:
            receipts[path] = Receipt.model_validate_json(path.read_bytes())
        except (ValidationError, FileNotFoundError):
            continue  # its job is running
    return receipts


def withdraw_proof(model: str, precision: str = "*", target: str = "*", keep_manifest: bool = False) -> None:
    """Remove whatever vouches for artifacts that are about to be replaced."""
    folder = ModelPaths(model).folder
    for overview in (INDEX_PAGE, SUMMARY):
        overview.unlink(missing_ok=True)
    for bundle in folder.glob(f"{precision}/{target}/bundle"):
        shutil.rmtree(bundle, ignore_errors=True)
    patterns = [f"{precision}/{target}/{name}" for name in _PROOF if not (keep_manifest and name == MANIFEST)]
    for pattern in (*patterns, f"{precision}/{REPORT}", "report.html", "*.csv"):
        for path in folder.glob(pattern):
            path.unlink(missing_ok=True)
