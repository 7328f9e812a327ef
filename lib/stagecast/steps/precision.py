"""A stage's fp32 graph to the graph that ships."""

from pathlib import Path

from stagecast.artifacts.hashing import files_hash
from stagecast.artifacts.paths import frame_files, graph_record, onnx_files
from stagecast.artifacts.receipts import withdraw_proof
from stagecast.backends.signature import Signature
from stagecast.records import GraphRecord
from stagecast.steps.job import Job


def precision(job: Job) -> None:
    withdraw_proof(job.model, job.wildcards["precision"])
    planned, name = job.plan.graphs[job.stage], job.settings["precision"]
    source, destination = job.paths.exported(job.stage), job.variant.onnx(job.stage)
    for outdated in onnx_files(destination):
        outdated.unlink(missing_ok=True)

    def write(folder: Path) -> bool:
        import onnx
        import safetensors.numpy

        from stagecast.passes.channels_last import channels_last
        from stagecast.passes.files import save_model
        from stagecast.passes.graph import export_graph, import_graph
        from stagecast.passes.precision import convert_precision

        frames = map(safetensors.numpy.load_file, frame_files(job.paths.recorded("calibrate", job.stage)))
        converted = convert_precision(
            onnx.load(source), name, frames, job.settings["keep_fp32"], planned.half_borders, planned.half_operators
        )
        model = converted.model
        if planned.channels_last:
            graph = import_graph(model)
            channels_last(graph, planned.channels_last)
            model = export_graph(graph)
        onnx.helper.set_model_props(model, {"stagecast.weights": planned.weights})
        GraphRecord(
            precision=name,
            signature=Signature.of(model, planned.channels_last),
            rewrites=GraphRecord.read(graph_record(source)).rewrites,
            islands=converted.islands,
            notes=converted.notes,
        ).write(graph_record(folder / destination.name))
        save_model(model, folder / destination.name)
        return True

    borders = planned.model_dump(include={"half_borders", "half_operators", "channels_last", "weights"})
    frames_used = planned.calibration_frames if name != "fp32" else None
    job.cached(
        [files_hash([*onnx_files(source), graph_record(source)]), borders, frames_used],
        destination.parent,
        write,
    )
