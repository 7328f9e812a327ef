"""What a bundle holds beside a variant's own files. docs/bundles.md describes it."""

import shlex
from pathlib import Path

from pydantic import BaseModel

from stagecast.atomic import write_text
from stagecast.errors import ArtifactError
from stagecast.hashing import file_hash
from stagecast.model.config import TensorRT, Verification
from stagecast.runtime.backends.signature import Profile, Signature
from stagecast.runtime.records import Manifest, Plan, Record

DESCRIPTION, CHECKSUMS = "bundle.json", "SHA256SUMS"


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


def reference_folder(bundle: Path, stage: str, side: str) -> Path:
    """`side` is inputs or outputs. Their files pair up by name."""
    return bundle / "reference" / stage / side


def trtexec_line(stage: str, signature: Signature, profile: Profile, options: TensorRT) -> str:
    words = ["trtexec", f"--onnx={stage}.onnx", f"--saveEngine={stage}.engine", "--stronglyTyped"]
    words.append(f"--memPoolSize=workspace:{max(options.workspace_size >> 20, 1)}M")
    ranges = {name: limits for name, limits in profile.items() if name in signature.inputs}
    for end in ("min", "opt", "max") if ranges else ():
        shapes = {name: signature.inputs[name].stored_order(getattr(limits, end)) for name, limits in ranges.items()}
        words.append(
            f"--{end}Shapes=" + ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
        )
    return shlex.join(words + [f"--staticPlugins={path}" for path in options.plugin_libraries])


def write_checksums(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    write_text(folder / CHECKSUMS, "".join(f"{file_hash(path)}  {path.relative_to(folder)}\n" for path in files))


def open_bundle(folder: Path) -> Bundle:
    """Its description, once the files that it came with are known to be whole. Those of a target may be remade."""
    if not (folder / CHECKSUMS).is_file() or not (folder / DESCRIPTION).is_file():
        raise ArtifactError(f"{folder} is not a bundle: it lacks {DESCRIPTION} or {CHECKSUMS}.")
    bundle = Bundle.read(folder / DESCRIPTION)
    for line in (folder / CHECKSUMS).read_text(encoding="utf-8").splitlines():
        known, _, name = line.partition("  ")
        if not name.startswith(f"{bundle.manifest.target.name}/") and file_hash(folder / name) != known:
            raise ArtifactError(f"{folder / name} is missing or differs from {CHECKSUMS}. Copy the bundle again.")
    return bundle
