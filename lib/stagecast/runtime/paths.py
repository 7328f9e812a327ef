"""Where results lie. Snakemake's wildcards, such as "{model}", are valid names here."""

from dataclasses import dataclass
from pathlib import Path

from stagecast.model.stages import Backend, artifact_path

RESULTS = Path("results")
INDEX_PAGE = RESULTS / "index.html"
SUMMARY = RESULTS / "summary.csv"
MANIFEST = "manifest.json"
REPORT = "report.json"
KERNELS = "kernels.zip"
WARM_UP_FRAME = "warm_up.safetensors"


@dataclass(frozen=True)
class ModelPaths:
    model: str

    @property
    def folder(self) -> Path:
        return RESULTS / self.model

    @property
    def page(self) -> Path:
        return self.folder / "report.html"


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

    @property
    def weights(self) -> Path:
        return self.target_folder / "weights.safetensors"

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
    def bundle(self) -> Path:
        return self.target_folder / "bundle"

    @property
    def benchmark(self) -> Path:
        return self.target_folder / "benchmark.json"

    @property
    def evaluation(self) -> Path:
        return self.target_folder / "evaluation.json"

    @property
    def recheck(self) -> Path:
        """What `stagecast verify` found, where a bundle came with a report."""
        return self.target_folder / "recheck.json"


def onnx_files(onnx_file: Path) -> list[Path]:
    """An ONNX file with its external weights, if it has any."""
    data = onnx_file.with_name(f"{onnx_file.name}.data")
    return [onnx_file, data] if data.exists() else [onnx_file]


def frame_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))
