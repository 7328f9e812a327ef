"""`stagecast build`: a bundle's engines for the machine that will run them."""

from collections.abc import Sequence
from pathlib import Path

from stagecast.atomic import replacing
from stagecast.graph.tf32 import safe_from_tf32
from stagecast.hashing import file_hash
from stagecast.model.config import TensorRT
from stagecast.runtime.backends.target import resolve_target
from stagecast.runtime.backends.tensorrt_builder import build_engine
from stagecast.runtime.bundle import engine_folder, open_bundle
from stagecast.runtime.paths import KERNELS
from stagecast.runtime.records import BuildRecord


def build(folder: Path, plugin_libraries: Sequence[Path] = ()) -> Path:
    bundle, target = open_bundle(folder), resolve_target(TensorRT())
    paths, manifest = engine_folder(folder, bundle, target), bundle.manifest.model_copy(deep=True)
    if paths.target == bundle.manifest.target.name:
        return paths.target_folder  # the bundle came with these engines
    plugins = [path.resolve() for path in plugin_libraries] or [folder / path for path in manifest.plugin_libraries]
    manifest.format_version = 2
    manifest.target, manifest.plugin_libraries = target, [str(path.resolve()) for path in plugins]
    manifest.files = {name: known for name, known in manifest.files.items() if not name.endswith((".engine", KERNELS))}
    engines = {}
    for stage, each in bundle.graphs.items():
        if manifest.graphs[stage].build.status != "fallback":
            with safe_from_tf32(paths.onnx(stage), manifest.graphs[stage].graph, target) as source:
                workspace = bundle.tensorrt.workspace_size
                engines[stage] = build_engine(source, each.signature, each.profile, target, workspace, plugins)
    for stage, engine in engines.items():
        with replacing(paths.engine(stage)) as partial:
            partial.write_bytes(engine)
        manifest.files[str(paths.engine(stage).relative_to(folder))] = file_hash(paths.engine(stage))
        record = BuildRecord(
            status="built", profile=bundle.graphs[stage].profile, support_warning=target.support_warning()
        )
        manifest.graphs[stage].build = record
    manifest.write(paths.manifest)
    return paths.target_folder
