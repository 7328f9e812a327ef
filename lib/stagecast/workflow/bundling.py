"""Filling a bundle's folder from a published variant."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch

from stagecast.atomic import copy_file, write_text
from stagecast.model.checkpoints import save_tensors
from stagecast.model.config import TensorRT, Verification
from stagecast.model.dependencies import IN_PACKAGE, Dependencies
from stagecast.model.stages import GraphStage, graph_stages
from stagecast.model.stored import stored_path
from stagecast.runtime.backends.pytorch import TorchRunner
from stagecast.runtime.bundle import (
    DESCRIPTION,
    ROUNDED_SIDES,
    Bundle,
    GraphContract,
    reference_folder,
    trtexec_line,
    write_checksums,
)
from stagecast.runtime.paths import WARM_UP_FRAME, VariantPaths
from stagecast.runtime.records import Manifest, Plan
from stagecast.verify.reports import Report
from stagecast.verify.rounding import rounded_runs
from stagecast.workflow.job import Job
from stagecast.workflow.paths import PROJECT
from stagecast.workflow.planned import PlannedModel, listed_frames
from stagecast.workflow.rebuilding import planned_stages

REFERENCE_FRAMES = 2


def fill_bundle(
    job: Job, folder: Path, variant: VariantPaths, plan_file: Path, model_file: Path, frame_lists: Sequence[Path]
) -> None:
    """`model_file` is the planned model's, and `frame_lists` are each graph's recorded verification inputs."""
    plan = Plan.read(plan_file)
    report = Report.read(variant.report)
    manifest = _copy_variant(variant, folder)
    for name, text in plan.bundle_files.items():
        write_text(folder / Path(name).name, text)
    if report.verdict == "partial":
        write_text(folder / "PARTIAL.txt", "\n".join(["Not all of this bundle was verified:", *report.not_checked, ""]))

    options = TensorRT(**manifest.provenance["config"]["tensorrt"])
    planned = PlannedModel.read(model_file)
    job.expect_code(planned.code)
    _, stages = planned_stages(job.model, planned, plan.graphs)
    graphs = {}
    for stage, frame_list in zip(graph_stages(stages), frame_lists, strict=True):
        deployed = manifest.graphs[stage.name]
        signature, profile = deployed.graph.signature, deployed.build.profile
        trtexec = trtexec_line(stage.name, signature, profile, options)
        graphs[stage.name] = GraphContract(signature=signature, profile=profile, trtexec=trtexec)
        _write_references(stage, deployed.graph.precision, listed_frames(frame_list)[:REFERENCE_FRAMES], folder)
    gates = Verification(**report.provenance["verification"])
    bundle = Bundle(
        verdict=report.verdict, graphs=graphs, tensorrt=options, verification=gates, plan=plan, manifest=manifest
    )
    bundle.write(folder / DESCRIPTION)
    write_checksums(folder)


def _copy_variant(variant: VariantPaths, folder: Path) -> Manifest:
    """Copy its files, and return its manifest as it is rewritten for the bundle."""
    manifest = Manifest.read(variant.manifest)
    paths = VariantPaths(folder, variant.target)
    # These go to the top of the bundle. They serve every target, and a user may leave a target's folder behind.
    shared = (Path(manifest.weights).name, WARM_UP_FRAME)
    names = {}  # from the variant's name for a file to the bundle's
    for name in manifest.files:
        base_name = Path(name).name
        names[name] = base_name if base_name in shared else name
        copy_file(variant.folder / name, folder / names[name])
    if stored := stored_path(manifest.factory.target, manifest.factory.args):
        copy_file(PROJECT / stored, folder / stored)
    manifest.project = "."
    manifest.weights = names[manifest.weights]
    manifest.files = {new: manifest.files[old] for old, new in names.items()}
    # The model's own code is installed beside a bundle, not found at the project's paths.
    shipped_code = {name: known for name, known in manifest.code.files.items() if name.startswith(IN_PACKAGE)}
    manifest.code = Dependencies(files=shipped_code, packages=manifest.code.packages)
    manifest.checkpoint = Dependencies()
    manifest.write(paths.manifest)
    copy_file(variant.report, paths.report)
    return manifest


def _write_references(stage: GraphStage, precision: str, frames: Sequence[Path], folder: Path) -> None:
    """Save the inputs and PyTorch's outputs, exact and rounded, against which the vehicle checks its own engines."""
    module = TorchRunner(stage, "cpu")
    # The vehicle's TensorRT may be one that computes fp32 in TF32.
    rounding = "tf32" if precision == "fp32" else precision
    sides = dict(zip(ROUNDED_SIDES, rounded_runs(module, rounding), strict=False))
    sides["outputs"] = module
    for frame in frames:
        copy_file(frame, reference_folder(folder, stage.name, "inputs") / frame.name)
        for side, run in sides.items():
            outputs = run(safetensors.torch.load_file(frame))
            save_tensors(reference_folder(folder, stage.name, side) / frame.name, outputs)
