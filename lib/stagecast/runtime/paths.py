"""Where results lie. Snakemake's wildcards, such as "{model}", are valid names here."""

from dataclasses import dataclass
from pathlib import Path

from stagecast.model.stages import Backend, artifact_path

RESULTS = Path("results")
INDEX_PAGE, SUMMARY = RESULTS / "index.html", RESULTS / "summary.csv"
HASH_MEMO = Path(".stagecast/hashes.json")
MANIFEST, REPORT = "manifest.json", "report.json"


@dataclass(frozen=True)
class ModelPaths:
    model: str

    @property
    def folder(self) -> Path:
        return RESULTS / self.model

    @property
    def work(self) -> Path:
        return self.folder / "work"

    @property
    def plan(self) -> Path:
        return self.work / "stages.json"

    @property
    def weights(self) -> Path:
        return self.work / "weights.safetensors"

    @property
    def frames(self) -> Path:
        return self.work / "frames"

    def recorded(self, part: str, stage: str | None = None) -> Path:
        """The folder of a stage's recorded inputs or, with no stage, of the samples."""
        return self.frames / part / ("samples" if stage is None else f"stages/{stage}")

    def exported(self, stage: str) -> Path:
        return artifact_path(self.work / "export", stage, Backend.ONNX)

    @property
    def search(self) -> Path:
        return self.work / "search.json"

    @property
    def receipts(self) -> Path:
        return self.work / "receipts"

    @property
    def page(self) -> Path:
        return self.folder / "report.html"

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    def log(self, job: str) -> Path:
        return self.logs / f"{job}.log"


@dataclass(frozen=True)
class VariantPaths:
    """One precision of a model, on one target."""

    folder: Path
    target: str

    @classmethod
    def of(cls, model: str, precision: str, target: str) -> "VariantPaths":
        return cls(ModelPaths(model).folder / precision, target)

    @property
    def target_folder(self) -> Path:
        return self.folder / self.target

    def onnx(self, stage: str) -> Path:
        return artifact_path(self.folder, stage, Backend.ONNX)

    def engine(self, stage: str) -> Path:
        return artifact_path(self.target_folder, stage, Backend.TENSORRT)

    def build_record(self, stage: str) -> Path:
        return self.target_folder / f"{stage}.build.json"

    def stage_checks(self, stage: str) -> Path:
        return self.target_folder / "checks" / "stages" / f"{stage}.json"

    @property
    def pipeline_checks(self) -> Path:
        return self.target_folder / "checks" / "pipeline.json"

    @property
    def manifest(self) -> Path:
        return self.target_folder / MANIFEST

    @property
    def report(self) -> Path:
        return self.target_folder / REPORT

    @property
    def latest_report(self) -> Path:
        return self.folder / REPORT

    @property
    def gate(self) -> Path:
        return self.target_folder / "checks" / "gate"

    @property
    def bundle(self) -> Path:
        return self.target_folder / "bundle"

    @property
    def benchmark(self) -> Path:
        return self.target_folder / "benchmark.json"

    @property
    def evaluation(self) -> Path:
        return self.target_folder / "evaluation.json"

    @property
    def evaluation_checks(self) -> Path:
        return self.target_folder / "checks" / "evaluation.json"

    @property
    def evaluation_gate(self) -> Path:
        return self.target_folder / "checks" / "evaluation-gate"


def graph_record(onnx_file: Path) -> Path:
    return onnx_file.with_suffix(".graph.json")


def onnx_files(onnx_file: Path) -> list[Path]:
    """An ONNX file with its external weights, if it has any."""
    data = onnx_file.with_name(f"{onnx_file.name}.data")
    return [onnx_file, data] if data.exists() else [onnx_file]


def frame_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))
