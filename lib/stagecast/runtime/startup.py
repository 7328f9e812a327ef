"""Storing a variant's compiled kernels, and loading them with a warm-up frame, so that first frames are quick."""

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from stagecast.model.samples import load_sample
from stagecast.runtime.backends.tensorrt_engine import Engine
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.backends.triton_cache import install_kernels
from stagecast.runtime.paths import KERNELS, WARM_UP_FRAME
from stagecast.runtime.pipeline import StagedPipeline

# The folders in the archive of kernels.
_TRITON = "triton/"
_TENSORRT = "tensorrt/"


def write_kernels(path: Path, pipeline: StagedPipeline, triton_files: Mapping[str, bytes]) -> None:
    entries = {_TRITON + name: content for name, content in triton_files.items()}
    entries |= {_TENSORRT + stage: engine.compiled_kernels() for stage, engine in _engines(pipeline).items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # a ZipInfo has a fixed date


def start_up(pipeline: StagedPipeline, files: Iterable[Path], warm_up: bool) -> None:
    """`files` are the variant's. One that was not tuned has neither kernels nor a frame."""
    by_name = {path.name: path for path in files}
    if KERNELS in by_name:
        _read_kernels(by_name[KERNELS], pipeline)
    if warm_up and WARM_UP_FRAME in by_name:
        pipeline.warm_up(load_sample(by_name[WARM_UP_FRAME]))


def _read_kernels(path: Path, pipeline: StagedPipeline) -> None:
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    install_kernels({name: content for name, content in entries.items() if name.startswith(_TRITON)})
    for stage, engine in _engines(pipeline).items():
        engine.use_kernels(entries.get(_TENSORRT + stage, b""))


def _engines(pipeline: StagedPipeline) -> dict[str, Engine]:
    return {stage: runner.engine for stage, runner in pipeline.runners.items() if isinstance(runner, TensorRTRunner)}
