"""`stagecast verify`: a bundle's engines against its reference outputs, on the machine that will run them."""

from pathlib import Path

import safetensors.torch

from stagecast.errors import ArtifactError, BackendError, describe
from stagecast.hashing import file_hash
from stagecast.model.config import TensorRT
from stagecast.runtime.backends.target import Target, resolve_target
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.bundle import Bundle, open_bundle, reference_folder
from stagecast.runtime.paths import VariantPaths, frame_files
from stagecast.runtime.records import Manifest
from stagecast.verify.comparator import compare_outputs
from stagecast.verify.measurements import Check, Measurements, Role
from stagecast.verify.reports import Report
from stagecast.verify.verdict import judge


def verify(folder: Path) -> Report:
    bundle, target = open_bundle(folder), resolve_target(TensorRT())
    paths = VariantPaths(folder, target.name)
    if target.is_portable:
        raise BackendError("this machine has no GPU, so no engine can be executed here.")
    if not paths.manifest.exists():
        raise ArtifactError(f"{folder} has no engines for {target.name}. Run `stagecast build` on it first.")
    manifest = Manifest.read(paths.manifest)
    if altered := [name for name, known in manifest.files.items() if file_hash(folder / name) != known]:
        raise ArtifactError(f"{folder / altered[0]} differs from {paths.manifest}. Run `stagecast build` again.")
    built = [stage for stage, graph in manifest.graphs.items() if graph.build.status == "built"]
    measured = {stage: Measurements(checks=[_check(bundle, manifest, paths, target, stage)]) for stage in built}
    report = judge(bundle.plan, manifest, measured, bundle.verification)
    # The report that the bundle came with also covers the pipeline, so only a failure replaces it.
    if report.failures or not paths.report.exists():
        report.write(paths.report)
    return report


def _check(bundle: Bundle, manifest: Manifest, paths: VariantPaths, target: Target, stage: str) -> Check:
    contract, planned = bundle.graphs[stage], bundle.plan.graphs[stage]
    check = Check(subject=stage, role=Role.BACKEND, ref="the bundle's outputs", test="tensorrt/cuda")
    plugins = [paths.folder / path for path in manifest.plugin_libraries]
    try:
        label = f"{manifest.model}/{stage}"
        runner = TensorRTRunner(
            label, paths.engine(stage), contract.signature, contract.profile, target, "cuda", plugins
        )
        check.executed_by = {stage: runner.executed_by}
        sides = (frame_files(reference_folder(paths.folder, stage, side)) for side in ("inputs", "outputs"))
        for files in zip(*sides, strict=True):
            inputs, expected = map(safetensors.torch.load_file, files)
            check.add(compare_outputs(expected, runner(inputs), inputs, planned, contract.signature))
            check.frames += 1
    except Exception as error:  # whatever stops a check is its result
        check.error = describe(error)
    return check
