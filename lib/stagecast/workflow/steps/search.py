"""The precision `auto`: which layers of which stages are quantized, and to what."""

from pathlib import Path

from stagecast.hashing import files_hash
from stagecast.model.config import AUTO
from stagecast.runtime.paths import onnx_files
from stagecast.workflow.job import Job
from stagecast.workflow.receipts import withdraw_proof


def search(job: Job) -> None:
    withdraw_proof(job.model, AUTO)

    def write(folder: Path) -> bool:
        with job.gpu(alone=True):
            from stagecast.workflow.steps.searcher import Searcher

            Searcher(job).run().write(folder / job.paths.search.name)
        return True

    graphs = [files_hash(onnx_files(job.paths.exported(stage))) for stage in job.plan.graphs]
    job.cached([graphs, job.plan], job.paths.work, write)
