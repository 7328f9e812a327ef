"""`load` and its first frames, in a new process whose caches are empty."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import Frames, jittered
from benchmarks.engines import CUDA
from stagecast.model.config import TensorRT
from stagecast.runtime.backends.target import resolve_target
from stagecast.runtime.loading import load
from stagecast.runtime.timing import elapsed_ms, summarize, time_frames

SHARES = (1.0, 0.7, 0.5, 0.35, 0.2, 0.1, 0.05, 0.01)
CACHE_VARIABLES = ("HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def of_many_sizes(cloud: torch.Tensor) -> list[torch.Tensor]:
    """The cloud, parts of it, and last the cloud with half of its points once more, a little apart."""
    parts = [cloud[: int(len(cloud) * share)] for share in SHARES]
    return [*parts, torch.cat([cloud, jittered(cloud[::2])])]


def first_frames(variant: Path, frames: Frames) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-m", "benchmarks.first_frames", str(variant), str(frames.folder)]
        environment = os.environ | dict.fromkeys(CACHE_VARIABLES, empty)
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(json.loads(output.splitlines()[-1]))


def _measure(variant: str, data: str) -> dict[str, Any]:
    """The frames are NumPy arrays. `load_s` includes the warm-up."""
    samples = [{"points": cloud.numpy()} for cloud in of_many_sizes(Frames(Path(data)).main()[0])]
    for library in ("triton", resolve_target(TensorRT()).package.replace("-", "_")):
        importlib.import_module(library)
    start = time.perf_counter()
    torch.zeros(1, device=CUDA).item()
    has_context = time.perf_counter()
    pipeline = load(variant)
    loaded = time.perf_counter()
    first, *others = (elapsed_ms(partial(pipeline, sample), CUDA) for sample in samples)
    return {
        "cuda_context_s": has_context - start,
        "load_s": loaded - has_context,
        "first_frame_ms": first,
        "first_of_another_size_ms": max(others),
        "first_of_each_size_ms": others,
        "median_ms": summarize(time_frames(pipeline, samples[:1], CUDA, calls=100, seconds=0.5))["median_ms"],
    }


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
