"""A stage's module to fp32 ONNX."""

from pathlib import Path

from stagecast.model.config import Onnx
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.paths import frame_files, graph_record
from stagecast.runtime.records import GraphRecord
from stagecast.workflow.job import Job
from stagecast.workflow.receipts import withdraw_proof


def export(job: Job) -> None:
    withdraw_proof(job.model)
    planned, options = job.plan.graphs[job.stage], Onnx(**job.settings["onnx"])
    destination = job.paths.exported(job.stage)

    def write(folder: Path) -> bool:
        import safetensors.torch

        from stagecast.graph.export.exporter import export_stage
        from stagecast.graph.files import save_model
        from stagecast.workflow.steps.planned_model import planned_graph

        traced = [job.stage, job.settings, declaration, seen, job.plan.code]
        example = safetensors.torch.load_file(frame_files(job.paths.recorded("calibrate", job.stage))[planned.example])
        model, rewrites = export_stage(planned_graph(job, job.stage), example, options, job.store, traced)
        GraphRecord(signature=Signature.of(model), rewrites=rewrites).write(graph_record(folder / destination.name))
        save_model(model, folder / destination.name)
        return True

    declaration = planned.model_dump(include={"inputs", "outputs", "dynamic_axes", "input_types"})
    # Tracing can bake in the example's values; the other exporter sees only its shapes.
    seen = planned.shapes_seen[planned.example] if options.dynamo else planned.calibration_frames
    job.cached([declaration, planned.weights, seen, job.plan.code], destination.parent, write)
