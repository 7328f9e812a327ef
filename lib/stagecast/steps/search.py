"""The precision `auto`: which layers of which stages are quantized, and to what."""

from pathlib import Path

from stagecast.artifacts.hashing import files_hash
from stagecast.artifacts.paths import onnx_files
from stagecast.artifacts.receipts import withdraw_proof
from stagecast.config.schema import AUTO
from stagecast.steps.job import Job


def search(job: Job) -> None:
    withdraw_proof(job.model, AUTO)

    def write(folder: Path) -> bool:
        with job.gpu(alone=True):
            from stagecast.steps.searcher import Searcher

            Searcher(job).run().write(folder / job.paths.search.name)
        return True

    graphs = [files_hash(onnx_files(job.paths.exported(stage))) for stage in job.plan.graphs]
    job.cached([graphs, job.plan], job.paths.work, write)
