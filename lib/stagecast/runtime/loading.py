"""Opening a deployed variant: `stagecast.load`, and the cache of pipelines that one job shares."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stagecast.errors import ArtifactError, BackendError, choices
from stagecast.hashing import file_hash
from stagecast.model.building import build_model
from stagecast.model.chain import Chain, flat_model
from stagecast.model.declaration import rebuild_stages
from stagecast.model.stages import Backend, GraphStage, Stage, graph_stages
from stagecast.runtime.backends.gpus import visible_gpus
from stagecast.runtime.backends.runner import usable_device
from stagecast.runtime.backends.target import gpu_slug, installed_version
from stagecast.runtime.current_verdict import current_verdict
from stagecast.runtime.found_pipelines import open_pipeline
from stagecast.runtime.paths import KERNELS, MANIFEST, VariantPaths
from stagecast.runtime.pipeline import StagedPipeline
from stagecast.runtime.records import GraphPlan, Manifest
from stagecast.runtime.runners import RunnerFactory
from stagecast.runtime.startup import start_up


class PipelineCache:
    """A variant's pipelines, each made on first use. It never rereads a file, so it lives for one run."""

    def __init__(self, paths: VariantPaths, manifest: Manifest, warm_up: bool = True) -> None:
        self.paths = paths
        self.manifest = manifest
        self._warm_up = warm_up
        self.project = (paths.folder / manifest.project).resolve()
        plugins = [self.project / Path(path).expanduser() for path in manifest.plugin_libraries]
        self.runner_factory = RunnerFactory(manifest.model, paths, manifest.target, plugins, manifest.cuda_graphs)
        self._pipelines: dict[tuple[Backend, torch.device], StagedPipeline] = {}
        self._state: dict[str, Any] = {}

    def model(self, device: torch.device) -> torch.nn.Module:
        """Build a new model, so that no state passes from a reference to what it checks.

        On the CPU all of them share the first one's parameters, which saves memory. Each has buffers of its own.
        """
        factory = self.manifest.factory
        weights = self.paths.folder / self.manifest.weights
        if device.type != "cpu":
            return build_model(factory, self.project, weights).to(device)
        model = build_model(factory, self.project, None if self._state else weights)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        if not self._state:
            state = model.state_dict()
            self._state = {name: value if name in parameters else copy.deepcopy(value) for name, value in state.items()}
            return model
        for name in parameters.keys() & self._state.keys():
            parameters[name].data = self._state[name]
        model.load_state_dict(self._state)
        return model

    def get(self, backend: Backend, device: torch.device | str) -> StagedPipeline:
        key = (backend, usable_device(device))
        if key not in self._pipelines:
            self._pipelines[key] = self.open(*key)
        return self._pipelines[key]

    def open(self, backend: Backend, device: torch.device) -> StagedPipeline:
        """Make a new pipeline, which shares no state with another."""
        manifest = self.manifest
        if backend is Backend.TENSORRT and device.type != "cuda":
            raise BackendError(f"TensorRT runs only on a CUDA device, not on '{device}'.")
        model, stages = self._model_and_stages(backend, device)
        graphs = graph_stages(stages)
        if [graph.name for graph in graphs] != list(manifest.graphs):
            raise ArtifactError(f"the model's graphs are not those of {self.paths.manifest}. Deploy it again.")
        factory = self.runner_factory
        runners = {each.name: factory.in_pipeline(each, manifest.graphs[each.name], backend, device) for each in graphs}
        replays = manifest.cuda_graphs and backend is Backend.TENSORRT
        pipeline = open_pipeline(model, stages, runners, device, manifest.model, replays, manifest.is_sequence)
        if backend is Backend.TENSORRT:
            start_up(pipeline, [self.paths.folder / name for name in manifest.files], self._warm_up)
        return pipeline

    def _model_and_stages(self, backend: Backend, device: torch.device) -> tuple[torch.nn.Module, Sequence[Stage]]:
        manifest = self.manifest
        name, first = next(iter(manifest.graphs.items()))
        if manifest.only_graph and not manifest.needs_model(backend):
            return torch.nn.Module(), [_without_module(name, manifest.only_graph)]
        model = self.model(device)
        signature = first.graph.signature
        found = manifest.found or {name: flat_model(list(signature.inputs), list(signature.outputs))}
        return model, rebuild_stages(model, manifest.stage_options, found)


def _without_module(name: str, graph: GraphPlan) -> GraphStage:
    """The stage of a graph that is the whole pipeline, made from its plan so that the model need not be imported."""
    return GraphStage(
        name,
        Chain(None, graph.found) if graph.found else torch.nn.Module(),
        list(graph.inputs),
        graph.outputs,
        output_fields=list(graph.output_fields.items()),
        onnx_dynamic_axes=graph.dynamic_axes,
        capacities=graph.capacities,
    )


def load(
    variant: str | Path,
    backend: Backend | str = Backend.TENSORRT,
    device: torch.device | str | None = None,
    *,
    allow_failed: bool = False,
    warm_up: bool = True,
) -> StagedPipeline:
    """Open a deployed variant as a callable from a sample to predictions on the host.

    It warns if the model's code or checkpoint has changed since it was verified, and if TensorRT is asked for and
    the verdict is only `partial`.

    Args:
        variant: The folder `results/<model>/<precision>`, or a bundle.
        backend: `tensorrt`, `onnx` or `pytorch`.
        device: By default `cuda` for TensorRT, and `cpu` for the others.
        allow_failed: Open a variant that failed verification, or has not been verified.
        warm_up: On TensorRT, run the frame that tuning stored, so that the caller's frames do not wait for kernels
            to compile or CUDA graphs to be recorded. A variant that was not tuned has no such frame.

    Returns:
        A `StagedPipeline`, which is also a context manager.

    Raises:
        ArtifactError: The folder has no manifest, a file differs from the manifest, no engines suit this machine,
            or the variant has not passed verification.
        BackendError: The backend is unknown, cannot run on the device, or cannot load a graph.
    """
    if backend not in list(Backend):
        raise BackendError(f"unknown backend '{backend}'. {choices(backend, Backend)}")
    backend = Backend(backend)
    device = usable_device(device or ("cuda" if backend is Backend.TENSORRT else "cpu"))
    paths = _choose_target(Path(variant), backend, device)
    cache = PipelineCache(paths, Manifest.read(paths.manifest), warm_up)
    _check_files(cache, backend)
    if backend is not Backend.PYTORCH and not allow_failed:
        _check_verdict(cache, backend)
    if changed := _changed_sources(cache, backend):
        warnings.warn(f"{variant} was verified before a change to {', '.join(changed)}. Deploy it again.", stacklevel=2)
    return cache.get(backend, device)


def _changed_sources(cache: PipelineCache, backend: Backend) -> list[str]:
    manifest = cache.manifest
    is_bundle = manifest.project == "."
    if is_bundle and not manifest.needs_model(backend):
        return []  # it runs without the model's code, which need not be on this machine
    return [*manifest.code.changes(cache.project), *manifest.checkpoint.changes(cache.project)]


def _choose_target(variant: Path, backend: Backend, device: torch.device) -> VariantPaths:
    """The newest target that this machine can run, with its own card before a portable one."""
    manifests = sorted(variant.glob(f"*/{MANIFEST}"), key=lambda path: path.stat().st_mtime, reverse=True)
    if not manifests:
        raise ArtifactError(
            f"{variant} has no manifest. Give results/<model>/<precision>, after `stagecast run engines` has made it."
        )
    if backend is not Backend.TENSORRT or device.type != "cuda":
        folders = [VariantPaths(variant, path.parent.name) for path in manifests]
        # All targets share the ONNX files. Prefer one with a report, since a newer one may not have been verified.
        return next((each for each in folders if each.report.exists()), folders[0])
    card = gpu_slug(visible_gpus()[device.index].name)
    targets = {path.parent.name: Manifest.read(path).target for path in manifests}
    for folder, target in sorted(targets.items(), key=lambda each: each[1].is_portable):
        if installed_version(target.package) == target.version and (target.is_portable or target.gpu == card):
            return VariantPaths(variant, folder)
    installed = [f"{t.package} {installed_version(t.package) or 'not installed'}" for t in targets.values()]
    raise ArtifactError(
        f"{variant} has engines for {', '.join(targets)}, but this machine has "
        f"'{card}' with {', '.join(dict.fromkeys(installed))}. Run the workflow here."
    )


def _check_files(cache: PipelineCache, backend: Backend) -> None:
    unused = {
        Backend.PYTORCH: (".onnx", ".data", ".engine", KERNELS),
        Backend.ONNX: (".engine", KERNELS),
        Backend.TENSORRT: (".onnx", ".data"),
    }
    for name, known in cache.manifest.files.items():
        if name == cache.manifest.weights and not cache.manifest.needs_model(backend):
            continue
        path = cache.paths.folder / name
        if not name.endswith(unused[backend]) and file_hash(path) != known:
            problem = "differs from the file in" if path.exists() else "is missing, though listed in"
            raise ArtifactError(f"{path} {problem} {cache.paths.manifest}. Run the workflow again to repair it.")


def _check_verdict(cache: PipelineCache, backend: Backend) -> None:
    verdict, source = current_verdict(cache.paths, cache.manifest)
    if verdict not in ("passed", "partial"):
        state = f"failed verification; see {source}" if verdict else "has not been verified"
        raise ArtifactError(f"{cache.paths.folder} {state}. To run it all the same, pass allow_failed=True.")
    if verdict == "partial" and backend is Backend.TENSORRT:
        warnings.warn(f"{source}: the verdict is only partial; its `not_checked` says why.", stacklevel=3)
