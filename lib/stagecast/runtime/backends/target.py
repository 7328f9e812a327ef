"""What an engine is built for: a TensorRT package, its version, and a GPU."""

from __future__ import annotations

import importlib
import re
from functools import cache
from importlib import metadata
from importlib.util import find_spec

from pydantic import BaseModel

from stagecast.errors import BackendError, ConfigError
from stagecast.model.config import TensorRT
from stagecast.runtime.backends.gpus import visible_gpus

PORTABLE = "portable"
RTX, STANDARD = "tensorrt-rtx", "tensorrt"
OLDEST_STANDARD = (10, 3)  # JetPack 6's
# NVIDIA's support matrix for TensorRT-RTX: Turing, Ampere, Ada and Blackwell RTX cards.
RTX_CAPABILITIES = {(7, 5), (8, 6), (8, 9), (12, 0), (12, 1)}


class Target(BaseModel, frozen=True):
    package: str
    version: str
    gpu: str

    @property
    def name(self) -> str:
        return f"{self.package}-{self.version}-{self.gpu}"

    @property
    def is_portable(self) -> bool:
        return self.gpu == PORTABLE

    @property
    def uses_tf32(self) -> bool:
        """TensorRT-RTX takes the flag that forbids TF32, but release 1.5 then computes in it all the same."""
        return self.package == RTX

    def check_machine(self, device_index: int = 0) -> None:
        """Refuse to build or run this target's engines with another TensorRT or on another card."""
        version = installed_version(self.package)
        if version != self.version:
            raise BackendError(
                f"the target is {self.package} {self.version}, but this machine has {version or 'none'}."
            )
        gpus = visible_gpus()
        found = gpu_slug(gpus[device_index].name) if device_index < len(gpus) else None
        if not self.is_portable and found != self.gpu:
            card = repr(found) if found else "no GPU"
            raise BackendError(
                f"the target GPU is '{self.gpu}', but this machine has {card}. Run there, or change tensorrt.gpu."
            )

    def support_warning(self) -> str | None:
        gpus = visible_gpus()
        if self.package != RTX or not gpus or gpus[0].capability in RTX_CAPABILITIES:
            return None
        return (
            f"NVIDIA does not support TensorRT-RTX {self.version} on the {gpus[0].name}. For this card, install "
            "standard TensorRT: `pip install tensorrt`, or stagecast's `gpu` extra."
        )


def gpu_slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


@cache
def installed_version(package: str) -> str | None:
    # The unsuffixed name is only a pointer to one of the others, and JetPack ships only it.
    for distribution in (f"{package}-cu13", f"{package}-cu12", package):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    # A system's package manager may install the module with no record of it.
    if package == STANDARD:
        spec = find_spec(STANDARD)
        if spec and spec.origin:
            return str(importlib.import_module(STANDARD).__version__)
    return None


def resolve_target(options: TensorRT) -> Target:
    gpu = gpu_slug(options.gpu or next((card.name for card in visible_gpus()), PORTABLE))
    package = options.package or (STANDARD if gpu != PORTABLE and installed_version(STANDARD) else RTX)
    if package == STANDARD and gpu == PORTABLE:
        raise ConfigError("tensorrt.package: standard TensorRT builds only on a GPU. Use tensorrt-rtx here.")
    version = installed_version(package)
    if version is None:
        raise ConfigError(f"tensorrt.package: {_how_to_install(options.package, gpu)}")
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if package == STANDARD and release < OLDEST_STANDARD:
        oldest = ".".join(map(str, OLDEST_STANDARD))
        raise ConfigError(f"tensorrt.package: TensorRT {version} is installed; stagecast needs {oldest} or later.")
    return Target(package=package, version=version, gpu=gpu)


def _how_to_install(chosen: str | None, gpu: str) -> str:
    if chosen == RTX or gpu == PORTABLE:
        return f"{RTX} is not installed. Run `pip install {RTX}`."
    return (
        f"{STANDARD} is not installed. To use the system's, install its Python package (python3-libnvinfer) and make "
        f"this environment with --system-site-packages. Otherwise run `pip install {STANDARD}`."
    )
