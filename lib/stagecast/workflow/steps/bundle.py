"""A verified variant as a folder of its own."""

import shutil
from pathlib import Path

import safetensors.torch

from stagecast.atomic import copy_file, partial_name, write_text
from stagecast.errors import StagecastError
from stagecast.model.checkpoints import save_tensors
from stagecast.model.config import TensorRT, Verification
from stagecast.model.stages import graph_stages
from stagecast.runtime.backends.pytorch import TorchRunner
from stagecast.runtime.bundle import (
    DESCRIPTION,
    Bundle,
    GraphContract,
    reference_folder,
    trtexec_line,
    write_checksums,
)
from stagecast.runtime.paths import VariantPaths, frame_files
from stagecast.runtime.records import Manifest
from stagecast.verify.reports import Report
from stagecast.workflow.job import Job
from stagecast.workflow.steps.planned_model import planned_stages

REFERENCE_FRAMES = 2


def bundle(job: Job) -> None:
    destination, report = job.variant.bundle, Report.read(job.variant.report)
    shutil.rmtree(destination, ignore_errors=True)
    if report.verdict == "failed":
        raise StagecastError("a variant that failed verification is not bundled.")
    if report.verdict == "partial" and not job.settings["bundle_partial"]:
        raise StagecastError("the verdict is only partial. To bundle it so marked, pass --config bundle_partial=true.")
    partial = partial_name(destination)
    try:
        _fill(job, partial, report)
        write_checksums(partial)
        partial.rename(destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    job.written.append(destination)


def _fill(job: Job, folder: Path, report: Report) -> None:
    manifest, paths = Manifest.read(job.variant.manifest), VariantPaths(folder, job.variant.target)
    weights = manifest.weights
    manifest.project, manifest.weights = ".", Path(weights).name
    names = {name: manifest.weights if name == weights else name for name in manifest.files}
    for old, new in names.items():
        copy_file(job.variant.folder / old, folder / new)
    manifest.files = {new: manifest.files[old] for old, new in names.items()}
    # The model's own code is installed beside a bundle, not found at the project's paths.
    manifest.code.files = {name: known for name, known in manifest.code.files.items() if name.startswith("stagecast:")}
    manifest.code.folders = {}
    manifest.write(paths.manifest)
    copy_file(job.variant.report, paths.report)
    for name, text in job.plan.bundle_files.items():
        write_text(folder / Path(name).name, text)
    if report.verdict == "partial":
        write_text(folder / "PARTIAL.txt", "\n".join(["Not all of this bundle was verified:", *report.not_checked, ""]))

    options, graphs = TensorRT(**manifest.provenance["config"]["tensorrt"]), {}
    references = {graph.name: TorchRunner(graph, "cpu") for graph in graph_stages(planned_stages(job)[1])}
    for stage, deployed in manifest.graphs.items():
        signature, profile = deployed.graph.signature, deployed.build.profile
        graphs[stage] = GraphContract(
            signature=signature, profile=profile, trtexec=trtexec_line(stage, signature, profile, options)
        )
        for frame in frame_files(job.paths.recorded("verify", stage))[:REFERENCE_FRAMES]:
            copy_file(frame, reference_folder(folder, stage, "inputs") / frame.name)
            outputs = references[stage](safetensors.torch.load_file(frame))
            save_tensors(reference_folder(folder, stage, "outputs") / frame.name, outputs)
    gates = Verification(**report.provenance["verification"])
    Bundle(
        verdict=report.verdict, graphs=graphs, tensorrt=options, verification=gates, plan=job.plan, manifest=manifest
    ).write(folder / DESCRIPTION)
