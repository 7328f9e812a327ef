"""Where the steps leave their work. Snakemake's wildcards, such as "{model}", are valid names here.

Snakemake removes a job's outputs before it runs, so nothing that `load` needs lies among them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from stagecast.runtime.paths import ModelPaths, VariantPaths

PROJECT = Path()
HASH_MEMO = Path(".stagecast/hashes.json")


def job_name(step: str, wildcards: Mapping[str, str]) -> str:
    """Such as `precision-fp16-backbone`. It names the job's record and its log."""
    values = [wildcards[name] for name in ("precision", "target", "stage", "shard") if name in wildcards]
    return "-".join([step, *values])


def graph_record(onnx_file: Path) -> Path:
    return onnx_file.with_suffix(".graph.json")


@dataclass(frozen=True)
class Work:
    model: str

    @property
    def folder(self) -> Path:
        return ModelPaths(self.model).folder / "work"

    @property
    def plan(self) -> Path:
        return self.folder / "stages.json"

    @property
    def weights(self) -> Path:
        return self.folder / "weights.safetensors"

    @property
    def whole_model(self) -> Path:
        return self.folder / "model.json"

    def module(self, stage: str) -> Path:
        return self.folder / "stages" / stage / "module.json"

    def declaration(self, stage: str) -> Path:
        return self.folder / "stages" / stage / "declaration.json"

    def frames(self, part: str, stage: str | None = None) -> Path:
        """The list of a stage's recorded inputs or, with no stage, of the samples."""
        owner = "samples" if stage is None else f"stages/{stage}"
        return self.folder / "frames" / part / owner / "frames.json"

    def exported(self, stage: str) -> Path:
        return self.folder / "export" / f"{stage}.onnx"

    def export_checks(self, stage: str) -> Path:
        return self.folder / "export" / f"{stage}.checks.json"

    @property
    def search(self) -> Path:
        return self.folder / "search.json"

    def variant(self, precision: str, target: str = "") -> "VariantWork":
        return VariantWork(self.folder / precision, target)

    @property
    def jobs(self) -> Path:
        return self.folder / "jobs"

    def job_record(self, job: str) -> Path:
        return self.jobs / f"{job}.json"

    def log(self, job: str) -> Path:
        return ModelPaths(self.model).folder / "logs" / f"{job}.log"


class VariantWork(VariantPaths):
    """Graphs and engines lie as they will once they are published."""

    def build_record(self, stage: str) -> Path:
        return self.target_folder / f"{stage}.build.json"

    def stage_checks(self, stage: str) -> Path:
        return self.target_folder / f"{stage}.checks.json"

    @property
    def tuning(self) -> Path:
        return self.target_folder / "tuning.json"

    @property
    def pipeline_checks(self) -> Path:
        return self.target_folder / "pipeline" / "checks.json"

    def scores(self, shard: str) -> Path:
        """`shard` is written as 3of8."""
        return self.target_folder / "scores" / shard / "scores.pickle"

    @property
    def evaluation_checks(self) -> Path:
        return self.target_folder / "pipeline" / "evaluation.json"

    @property
    def gate(self) -> Path:
        return self.target_folder / "gate"

    @property
    def evaluation_gate(self) -> Path:
        return self.target_folder / "evaluation-gate"
