"""A stage's fp32 graph to the graph that ships."""

from pathlib import Path

from stagecast.hashing import files_hash
from stagecast.model.config import AUTO, QUANTIZED
from stagecast.runtime.paths import graph_record, onnx_files
from stagecast.runtime.records import Search
from stagecast.workflow.job import Job
from stagecast.workflow.receipts import withdraw_proof


def precision(job: Job) -> None:
    withdraw_proof(job.model, job.wildcards["precision"])
    planned, name = job.plan.graphs[job.stage], job.settings["precision"]
    source, destination = job.paths.exported(job.stage), job.variant.onnx(job.stage)
    for outdated in onnx_files(destination):
        outdated.unlink(missing_ok=True)
    searched = Search.read(job.paths.search).stages[job.stage] if name == AUTO else None

    def write(folder: Path) -> bool:
        from stagecast.workflow.steps.shipping import GraphShipper

        shipper = GraphShipper(job.model, job.plan, job.stage, job.settings)
        shipper.write(searched or shipper.forced(name), folder / destination.name)
        return True

    borders = planned.model_dump(include={"half_borders", "half_operators", "channels_last", "weights"})
    frames_used = planned.calibration_frames if name != "fp32" else None
    quantized = (
        [searched, planned.trained_ranges, job.plan.reuses_frames, job.plan.quantization_inputs[job.stage]]
        if name in QUANTIZED
        else None
    )
    inputs = [files_hash([*onnx_files(source), graph_record(source)]), borders, frames_used, quantized]
    job.cached(inputs, destination.parent, write)
