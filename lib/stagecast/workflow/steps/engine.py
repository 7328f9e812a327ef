"""A shipped graph to an engine. A build that fails is recorded, so that the report can say why."""

from dataclasses import asdict
from pathlib import Path

from stagecast.errors import BackendError, MissingPluginError
from stagecast.hashing import files_hash
from stagecast.model.stages import Backend
from stagecast.runtime.backends.gpus import visible_gpus
from stagecast.runtime.backends.tensorrt_builder import build_engine
from stagecast.runtime.paths import graph_record, onnx_files
from stagecast.runtime.records import BuildRecord, GraphRecord
from stagecast.workflow.job import Job
from stagecast.workflow.receipts import withdraw_proof


def engine(job: Job) -> None:
    variant, planned = job.variant, job.plan.graphs[job.stage]
    withdraw_proof(job.model, job.wildcards["precision"], variant.target)
    variant.engine(job.stage).unlink(missing_ok=True)
    source = variant.onnx(job.stage)
    profile = planned.profile(job.settings["input_shapes"])
    falls_back = Backend.TENSORRT in planned.fallback_backends

    def build(folder: Path) -> None:
        signature = GraphRecord.read(graph_record(source)).signature
        timings = job.store.root / "timing" / f"{job.target.name}.cache"
        serialized = build_engine(
            source, signature, profile, job.target, job.settings["workspace_size"], job.plugin_libraries, timings
        )
        (folder / variant.engine(job.stage).name).write_bytes(serialized)

    def write(folder: Path) -> bool:
        record = BuildRecord(status="fallback" if falls_back else "built", profile=profile)
        with job.gpu():
            try:
                if not falls_back:
                    build(folder)
            except BackendError as error:
                record.status = "needs_plugin" if isinstance(error, MissingPluginError) else "failed"
                record.reason = str(error)
            if not job.target.is_portable and visible_gpus():
                record.machine, record.support_warning = (
                    asdict(visible_gpus()[0]),
                    job.target.support_warning(),
                )
        record.write(folder / variant.build_record(job.stage).name)
        return record.status != "failed"

    job.cached(
        [files_hash(onnx_files(source)), planned.channels_last, profile, falls_back],
        variant.target_folder,
        write,
    )
