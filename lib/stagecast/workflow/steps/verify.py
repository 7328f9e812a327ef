"""Measuring a stage, and then the whole pipeline."""

from pathlib import Path

from stagecast.hashing import files_hash
from stagecast.model.config import Factory, Scenario
from stagecast.runtime.paths import frame_files, onnx_files
from stagecast.runtime.records import Manifest
from stagecast.verify.measurements import Measurements
from stagecast.workflow.job import Job
from stagecast.workflow.receipts import withdraw_proof
from stagecast.workflow.steps.manifest import deployed_graph


def verify_stage(job: Job) -> None:
    variant = job.variant
    deployed = deployed_graph(variant, job.stage, job.settings["accelerated"])
    destination = variant.stage_checks(job.stage)

    def write(folder: Path) -> bool:
        with job.gpu(alone=bool(job.settings["in_fp16"])):
            from stagecast.runtime.runners import RunnerFactory
            from stagecast.verify.stage_checks import StageVerifier
            from stagecast.workflow.steps.planned_model import planned_graph

            factory = RunnerFactory(job.model, variant, job.target, job.plugin_libraries, job.settings["cuda_graphs"])
            frames = frame_files(job.paths.recorded("verify", job.stage))
            verifier = StageVerifier(planned_graph(job, job.stage), deployed, factory, frames)
            measured = verifier.measure(_scenarios(job))
            if job.settings["in_fp16"] and deployed.graph.signature.is_quantized and verifier.engine:
                from stagecast.workflow.steps.engine_speed import beside_fp16

                measured.notes.append(beside_fp16(job, verifier.engine, deployed.graph.precision))
        return _store(measured, folder / destination.name)

    _withdraw_verdict(job)
    artifacts = files_hash([*onnx_files(variant.onnx(job.stage)), variant.engine(job.stage)])
    job.cached([artifacts, deployed, job.plan.graphs[job.stage], job.plan.code], destination.parent, write)


def verify_pipeline(job: Job) -> None:
    destination = job.variant.pipeline_checks

    def write(folder: Path) -> bool:
        with job.gpu():
            from stagecast.model.samples import load_sample
            from stagecast.runtime.loading import PipelineCache
            from stagecast.verify.pipeline_checks import PipelineVerifier

            samples = [load_sample(path) for path in frame_files(job.paths.recorded("verify"))]
            verifier = PipelineVerifier(
                PipelineCache(job.variant),
                samples,
                job.plan.predictions,
                job.settings["metric"] and Factory(**job.settings["metric"]),
            )
            measured = verifier.measure(_scenarios(job))
            if saved := job.settings["saved_predictions"]:
                measured.checks.append(verifier.check_import(Path(saved).expanduser(), job.plan.frames["verify"]))
        return _store(measured, folder / destination.name)

    _withdraw_verdict(job)
    job.cached(
        [Manifest.read(job.variant.manifest).identity(), job.plan.samples, job.plan.frames, job.plan.metric_code],
        destination.parent,
        write,
    )


def _scenarios(job: Job) -> list[Scenario] | None:
    configured = job.settings["scenarios"]
    return configured and [Scenario(**each) for each in configured]


def _withdraw_verdict(job: Job) -> None:
    withdraw_proof(job.model, job.wildcards["precision"], job.variant.target, keep_manifest=True)


def _store(measured: Measurements, path: Path) -> bool:
    measured.write(path)
    return not any(check.error for check in measured.checks)
