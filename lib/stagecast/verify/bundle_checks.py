"""`stagecast verify`: a bundle's engines against its reference outputs, on the machine that will run them.

Nothing here imports torch.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors.numpy import load_file

from stagecast.errors import ArtifactError, BackendError
from stagecast.hashing import file_hash
from stagecast.model.config import TensorRT
from stagecast.runtime.backends.array_runner import ArrayRunner, Arrays, TensorRTArrayRunner
from stagecast.runtime.backends.signature import Profile
from stagecast.runtime.backends.target import resolve_target
from stagecast.runtime.bundle import ROUNDED_SIDES, Bundle, engine_folder, open_bundle, reference_folder
from stagecast.runtime.paths import VariantPaths, frame_files
from stagecast.runtime.records import Manifest
from stagecast.verify.comparison import Comparison, Frame, recording_errors
from stagecast.verify.graph_outputs import GraphOutputs
from stagecast.verify.measurements import Check, Measurements, Role
from stagecast.verify.reports import Report
from stagecast.verify.task import Task, build_task
from stagecast.verify.verdict import judge


def verify(folder: Path) -> Report:
    """Run each of the bundle's engines for this machine, then write the report and return it."""
    bundle = open_bundle(folder)
    target = resolve_target(TensorRT())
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
    has_own_report = paths.target == bundle.manifest.target.name  # which came with the bundle, and must stay
    report.write(paths.recheck if has_own_report else paths.report)
    return report


def _check_engine(bundle: Bundle, manifest: Manifest, paths: VariantPaths, stage: str) -> Check:
    def open_engine() -> ArrayRunner:
        label = f"{manifest.model}/{stage}"
        signature = bundle.graphs[stage].signature
        plugins = [paths.folder / path for path in manifest.plugin_libraries]
        return TensorRTArrayRunner(label, paths.engine(stage), signature, manifest.target, plugins)

    return check_against_bundle(bundle, paths.folder, stage, open_engine)


def check_against_bundle(bundle: Bundle, folder: Path, stage: str, open_runner: Callable[[], ArrayRunner]) -> Check:
    precision = bundle.manifest.graphs[stage].graph.precision
    check = Check(
        subject=stage, role=Role.BACKEND, ref="the bundle's outputs", test="tensorrt/cuda", precision=precision
    )
    inputs = frame_files(reference_folder(folder, stage, "inputs"))
    files: dict[Frame, str] = {}
    for place, file in zip(bundle.plan.frames["verify"], inputs, strict=False):
        if _is_too_small(load_file(file), bundle.graphs[stage].profile):
            check.notes.append(f"{stage}: frame {place} has too few rows for the engine, and was left out")
        else:
            files[Frame(f"frame {place}", partial(load_file, file))] = file.name

    def stored(side: str) -> Callable[[Frame], Arrays]:
        return lambda frame: load_file(reference_folder(folder, stage, side) / files[frame])

    with recording_errors(check):
        runner = open_runner()
        check.executed_by = {stage: runner.executed_by}
        comparison = Comparison(check, stored("outputs"), _task_of(bundle, folder, stage))
        comparison.run(files, runner)
        rounded = [stored(side) for side in ROUNDED_SIDES if reference_folder(folder, stage, side).exists()]
        comparison.explain(list(files), rounded)
    return check


def _is_too_small(inputs: Arrays, profile: Profile) -> bool:
    """The pipeline gives an engine zeros in place of an empty frame, and discards what comes out."""
    for name, limits in profile.items():
        if any(size < least for size, least in zip(inputs[name].shape, limits.min, strict=True)):
            return True
    return False


def _task_of(bundle: Bundle, folder: Path, stage: str) -> Task:
    if factory := bundle.plan.bundle_tasks.get(stage):
        return build_task(factory, None, folder)
    return GraphOutputs(bundle.plan.graphs[stage], bundle.graphs[stage].signature)
