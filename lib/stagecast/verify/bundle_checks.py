"""`stagecast verify`: a bundle's engines against its reference outputs, on the machine that will run them."""

from collections.abc import Callable
from pathlib import Path

import safetensors.torch

from stagecast.errors import ArtifactError, BackendError
from stagecast.hashing import file_hash
from stagecast.model.config import TensorRT
from stagecast.runtime.backends.runner import Runner, Tensors
from stagecast.runtime.backends.target import resolve_target
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.bundle import ROUNDED_SIDES, Bundle, engine_folder, open_bundle, reference_folder
from stagecast.runtime.paths import VariantPaths, frame_files
from stagecast.runtime.records import Manifest
from stagecast.verify.comparison import Comparison, Frame, recording_errors
from stagecast.verify.edge_frames import recorded_frames
from stagecast.verify.graph_outputs import GraphOutputs
from stagecast.verify.measurements import Check, Measurements, Role
from stagecast.verify.reports import Report
from stagecast.verify.verdict import judge


def verify(folder: Path) -> Report:
    bundle, target = open_bundle(folder), resolve_target(TensorRT())
    paths = engine_folder(folder, bundle, target)
    if target.is_portable:
        raise BackendError("this machine has no GPU, so no engine can be executed here.")
    if not paths.manifest.exists():
        raise ArtifactError(f"{folder} has no engines for {target.name}. Run `stagecast build` on it first.")
    manifest = Manifest.read(paths.manifest)
    if altered := [name for name, known in manifest.files.items() if file_hash(folder / name) != known]:
        raise ArtifactError(f"{folder / altered[0]} differs from {paths.manifest}. Run `stagecast build` again.")
    built = [stage for stage, graph in manifest.graphs.items() if graph.build.status == "built"]
    measured = {stage: Measurements(checks=[_check_engine(bundle, manifest, paths, stage)]) for stage in built}
    report = judge(bundle.plan, manifest, measured, bundle.verification)
    report.write(paths.recheck if paths.target == bundle.manifest.target.name else paths.report)
    return report


def _check_engine(bundle: Bundle, manifest: Manifest, paths: VariantPaths, stage: str) -> Check:
    def open_engine() -> Runner:
        contract, label = bundle.graphs[stage], f"{manifest.model}/{stage}"
        plugins = [paths.folder / path for path in manifest.plugin_libraries]
        engine = paths.engine(stage)
        return TensorRTRunner(label, engine, contract.signature, contract.profile, manifest.target, "cuda", plugins)

    return check_against_bundle(bundle, paths.folder, stage, open_engine)


def check_against_bundle(bundle: Bundle, folder: Path, stage: str, open_runner: Callable[[], Runner]) -> Check:
    precision = bundle.manifest.graphs[stage].graph.precision
    check = Check(
        subject=stage, role=Role.BACKEND, ref="the bundle's outputs", test="tensorrt/cuda", precision=precision
    )
    files = frame_files(reference_folder(folder, stage, "inputs"))
    frames = dict(zip(recorded_frames(files, bundle.plan.frames["verify"]), files, strict=True))

    def stored(side: str) -> Callable[[Frame], Tensors]:
        return lambda frame: safetensors.torch.load_file(reference_folder(folder, stage, side) / frames[frame].name)

    with recording_errors(check):
        runner = open_runner()
        check.executed_by = {stage: runner.executed_by}
        task = GraphOutputs(bundle.plan.graphs[stage], bundle.graphs[stage].signature)
        comparison = Comparison(check, stored("outputs"), task)
        comparison.run(frames, runner)
        rounded = [stored(side) for side in ROUNDED_SIDES if reference_folder(folder, stage, side).exists()]
        comparison.explain(list(frames), rounded)
    return check
