"""`stagecast doctor`: what is installed, what this machine can build and run, and what would add to that."""

import shutil
from collections.abc import Iterator
from importlib.util import find_spec

from tabulate import tabulate

from stagecast.cli.installation import HOW_TO_COMPLETE, missing_for_workflow
from stagecast.errors import ConfigError
from stagecast.hashing import ABSENT
from stagecast.model.config import TensorRT
from stagecast.model.extensions import libraries
from stagecast.provenance import package_version, tool_versions
from stagecast.runtime.backends.gpus import visible_gpus
from stagecast.runtime.backends.target import RTX, STANDARD, Target, installed_version, resolve_target

Ability = tuple[str, str]  # something that a machine might do, and what this one lacks for it, if anything


def doctor() -> Iterator[str]:
    versions = {name: package_version(name) for name in ("stagecast", "snakemake")} | tool_versions()
    versions |= {name: installed_version(name) or "absent" for name in (RTX, STANDARD)}
    cards = [f"{gpu.name}, compute capability {gpu.capability[0]}.{gpu.capability[1]}" for gpu in visible_gpus()]
    gpu_rows = [("GPU", card) for card in cards or ["none"]]
    yield tabulate([*versions.items(), *gpu_rows], disable_numparse=True)
    try:
        target = resolve_target(TensorRT())
    except ConfigError as error:
        rows = [("build and run engines", str(error).removeprefix("tensorrt.package: "))]
    else:
        rows = [("build engines", ""), *_on_a_gpu(target)]
        yield f"\ntarget: {target.name}"
        if warning := target.support_warning():
            yield warning
    lacks_slurm = "" if shutil.which("sbatch") else "This machine has no sbatch."
    rows += [
        ("run the workflow", HOW_TO_COMPLETE if missing_for_workflow() else ""),
        *_old_spconv(),
        ("submit to Slurm", lacks_slurm or _missing_extra("snakemake_executor_plugin_slurm", "slurm")),
        ("track with MLflow", _missing_extra("mlflow", "mlflow")),
        *((f"read format: {kind}", _missing_extra(module, kind)) for kind, module in libraries().items()),
    ]
    table = [[what, "no" if why else "yes", why] for what, why in rows]
    yield "\n" + tabulate(table, ["this machine can", "", "what it would take"])


def _on_a_gpu(target: Target) -> list[Ability]:
    if target.is_portable:
        return [("run engines", "An NVIDIA GPU and its driver. Without one the best verdict is `partial`.")]
    if not find_spec("torch"):
        return [("verify a bundle", "")]
    import torch

    from stagecast.runtime.backends.onnx_runtime import has_cuda_provider

    lacks_cuda = "" if torch.cuda.is_available() else "A build of torch for this driver's CUDA; see pytorch.org."
    lacks_triton = "" if find_spec("triton") else "`pip install triton`"
    return [
        ("verify a bundle", ""),
        ("run engines", lacks_cuda),
        ("run accelerated stages", lacks_cuda or lacks_triton),
        ("run ONNX Runtime on cuda", "" if has_cuda_provider() else "onnxruntime-gpu, with its CUDA and cuDNN."),
    ]


def _old_spconv() -> list[Ability]:
    if package_version("spconv-cu120") == ABSENT:
        return []
    crashes = not package_version("numpy").startswith("1.")
    return [("use spconv-cu120", "NumPy 1, or spconv-cu126 in its place. It crashes under NumPy 2." if crashes else "")]


def _missing_extra(module: str, extra: str) -> str:
    return "" if find_spec(module) else f"stagecast's `{extra}` extra."
