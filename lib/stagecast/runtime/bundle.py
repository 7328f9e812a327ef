"""What a bundle holds beside a variant's own files. docs/bundles.md describes it."""

import shlex
from pathlib import Path
from typing import Any

from pydantic import BaseModel, model_validator

from stagecast.atomic import write_text
from stagecast.errors import ArtifactError
from stagecast.hashing import file_hash
from stagecast.model.config import DEFAULT, QUANTIZED, TensorRT, Verification
from stagecast.runtime.backends.signature import Profile, Signature
from stagecast.runtime.backends.target import Target
from stagecast.runtime.paths import VariantPaths
from stagecast.runtime.records import Manifest, Plan, Record

DESCRIPTION = "bundle.json"
CHECKSUMS = "SHA256SUMS"
ROUNDED_SIDES = ("rounded-1", "rounded-2")  # what PyTorch gives under two draws of rounding


class GraphContract(BaseModel):
    signature: Signature
    profile: Profile
    trtexec: str


class Bundle(Record):
    verdict: str
    graphs: dict[str, GraphContract]
    tensorrt: TensorRT
    verification: Verification
    plan: Plan
    manifest: Manifest  # of the target that the bundle was made on

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, content: Any) -> Any:
        """Version 1 had other default gates, and no record of what rounding does. Its bundles keep their gates."""
        if not isinstance(content, dict) or content.get("format_version") != 1:
            return content
        table = content["verification"]["tolerance"]
        for row in table.values():
            for tolerance in row.values():
                tolerance["mismatch"] = tolerance["mismatch"] or None  # 0 was written where config said nothing
        is_quantized = content["manifest"]["precision"] in QUANTIZED
        old_default = {"relative": 0.1} if is_quantized else {"absolute": 0.01}
        table.setdefault(DEFAULT, {}).setdefault(DEFAULT, old_default)
        return content


def reference_folder(bundle: Path, stage: str, side: str) -> Path:
    """`side` is inputs, outputs, or one of ROUNDED_SIDES. Their files pair up by name."""
    return bundle / "reference" / stage / side


def trtexec_line(stage: str, signature: Signature, profile: Profile, options: TensorRT) -> str:
    words = ["trtexec", f"--onnx={stage}.onnx", f"--saveEngine={stage}.engine", "--stronglyTyped", "--noTF32"]
    words.append(f"--memPoolSize=workspace:{max(options.workspace_size >> 20, 1)}M")
    ranges = {name: limits for name, limits in profile.items() if name in signature.inputs}
    if ranges:
        words += [f"--{end}Shapes={_trtexec_shapes(signature, ranges, end)}" for end in ("min", "opt", "max")]
    words += [f"--staticPlugins={path}" for path in options.plugin_libraries]
    return shlex.join(words)


def _trtexec_shapes(signature: Signature, ranges: Profile, end: str) -> str:
    """As in `points:1x5,image:1x3x224x224`. `end` is min, opt or max."""
    entries = []
    for name, limits in ranges.items():
        shape = signature.inputs[name].stored_order(getattr(limits, end))
        entries.append(f"{name}:{'x'.join(map(str, shape))}")
    return ",".join(entries)


def write_checksums(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    write_text(folder / CHECKSUMS, "".join(f"{file_hash(path)}  {path.relative_to(folder)}\n" for path in files))


def _read_checksums(folder: Path) -> dict[str, str]:
    """Each listed file's hash, by its path in the bundle."""
    listed = {}
    for line in (folder / CHECKSUMS).read_text(encoding="utf-8-sig").splitlines():
        known, _, name = line.partition("  ")
        if name:
            listed[name] = known
    return listed


def open_bundle(folder: Path) -> Bundle:
    """Read a bundle's description, and check its files against their hashes.

    The engines' folder is not checked here, since a bundle may be copied to another machine without it.
    """
    if not (folder / CHECKSUMS).is_file() or not (folder / DESCRIPTION).is_file():
        raise ArtifactError(f"{folder} is not a bundle: it lacks {DESCRIPTION} or {CHECKSUMS}.")
    bundle = Bundle.read(folder / DESCRIPTION)
    listed = _read_checksums(folder)
    frames = (str(path.relative_to(folder)) for path in folder.glob("reference/*/*/*.safetensors"))
    if unlisted := [name for name in (DESCRIPTION, *bundle.manifest.files, *frames) if name not in listed]:
        raise ArtifactError(f"{folder / CHECKSUMS} does not list {unlisted[0]}. Copy the bundle again.")
    for name, known in [*listed.items(), *bundle.manifest.files.items()]:
        is_in_engine_folder = name.startswith(f"{bundle.manifest.target.name}/")
        if not is_in_engine_folder and file_hash(folder / name) != known:
            raise ArtifactError(f"{folder / name} is missing or differs from {CHECKSUMS}. Copy the bundle again.")
    return bundle


def engine_folder(folder: Path, bundle: Bundle, target: Target) -> VariantPaths:
    """Where this target's engines are, or go. What a bundle came with is never replaced."""
    paths = VariantPaths(folder, target.name)
    manifest = bundle.manifest
    if target != manifest.target:
        return paths
    is_built = all(graph.build.status in ("built", "fallback") for graph in manifest.graphs.values())
    is_whole = paths.manifest.exists() and all(
        file_hash(folder / name) == known for name, known in manifest.files.items()
    )
    return paths if is_built and is_whole else VariantPaths(folder, f"{target.name}-rebuilt")
