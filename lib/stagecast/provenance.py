"""Which code and tools made an artifact."""

import platform
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

from stagecast.hashing import ABSENT, digest, file_hash

PACKAGE = Path(__file__).resolve().parent
# These count among a model's own code, and only for the models that import them.
_NOT_FRAMEWORK = tuple(f"{PACKAGE}/{name}/" for name in ("models", "lidar", "_project"))
TOOLS = (
    "torch",
    "triton",
    "numpy",
    "onnx",
    "onnxscript",
    "onnx-ir",
    "onnx-graphsurgeon",
    "onnxruntime",
    "onnxruntime-gpu",
)


def is_framework_file(path: Path | str) -> bool:
    """By text, since each job asks this thousands of times and pathlib is slow."""
    text = f"{path}/"
    return text.startswith(f"{PACKAGE}/") and not text.startswith(_NOT_FRAMEWORK)


@cache
def framework_hash() -> str:
    sources = filter(is_framework_file, [*PACKAGE.rglob("*.py"), *PACKAGE.glob("report/templates/*")])
    return digest({str(path.relative_to(PACKAGE)): file_hash(path) for path in sources})


@cache
def package_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ABSENT


@cache
def package_identity(name: str) -> str:
    """Its version. A package installed from a folder or a repository changes without one, so its files count too."""
    version = package_version(name)
    if version == ABSENT or name in TOOLS or not metadata.distribution(name).read_text("direct_url.json"):
        return version
    code = [file for file in metadata.files(name) or () if file.suffix in (".py", ".so")]
    hashes = sorted((str(file), file.hash.value) for file in code if file.hash)
    return f"{version} {digest(hashes)[:12]}"


@cache
def tool_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), **{name: package_version(name) for name in TOOLS}}
    return {name: version for name, version in versions.items() if version != ABSENT}


def git_commit(project: Path) -> str | None:
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=project, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def packaged_project() -> Path:
    """The folder with the Snakefile and the demos: inside an installed wheel, or else the checkout."""
    return PACKAGE / "_project" if (PACKAGE / "_project").is_dir() else PACKAGE.parents[1]
