"""What a user's code depended on, and whether any of it has changed since."""

import os
import site
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path

from pydantic import BaseModel

from stagecast.hashing import ABSENT, digest, file_hash
from stagecast.provenance import PACKAGE, package_identity

IN_PACKAGE = "stagecast:"
# A run makes these, so a listing of the project's folder must not count them.
GENERATED = {"results", ".snakemake", ".stagecast", "__pycache__"}


class Dependencies(BaseModel):
    """Names to hashes or versions. Paths inside the project or stagecast are relative, so both can move."""

    files: dict[str, str] = {}
    folders: dict[str, str] = {}  # that were listed
    paths: dict[str, str] = {}  # that were asked about, with what they are
    modules: dict[str, str] = {}  # where the import path leads for each
    variables: dict[str, str] = {}  # of the environment; hashed, since they may be secrets
    packages: dict[str, str] = {}  # that the code names
    indirect_packages: dict[str, str] = {}
    unwatched: list[str] = []  # ways to read that cannot be followed

    def changes(self, project: Path) -> list[str]:
        return list(dict.fromkeys(self._changes(project)))

    def _changes(self, project: Path) -> Iterator[str]:
        kinds: list[tuple[str, dict[str, str], Callable[[str], str]]] = [
            ("{}", self.files, lambda name: file_hash(locate(name, project))),
            ("the listing of {}", self.folders, lambda name: listing(locate(name, project))),
            ("{}", self.paths, lambda name: kind_of_path(locate(name, project))),
            ("the place of module {}", self.modules, partial(place_of_module, project=project)),
            ("${}", self.variables, lambda name: variable_hash(name, os.environ.get(name))),
            ("{}", self.packages | self.indirect_packages, package_identity),
        ]
        for form, known, measure in kinds:
            yield from (form.format(name) for name, value in known.items() if measure(name) != value)

    def content(self) -> "Dependencies":
        """The part that says what the code is, wherever it lies and whichever process looked."""
        return Dependencies(files=self.files, packages=self.packages)


def portable(path: Path, project: Path) -> str:
    if path.is_relative_to(PACKAGE):
        return f"{IN_PACKAGE}{path.relative_to(PACKAGE)}"
    return str(path.relative_to(project) if path.is_relative_to(project) else path)


def locate(name: str, project: Path) -> Path:
    return PACKAGE / name.removeprefix(IN_PACKAGE) if name.startswith(IN_PACKAGE) else project / name


def listing(folder: Path) -> str:
    return digest(sorted({path.name for path in folder.iterdir()} - GENERATED)) if folder.is_dir() else ABSENT


def kind_of_path(path: Path) -> str:
    kind = "folder" if path.is_dir() else "file" if path.exists() else ABSENT
    return f"{kind} at {path.readlink()}" if path.is_symlink() else kind


def variable_hash(name: str, value: str | None) -> str:
    return ABSENT if value is None else digest([name, value])


def place_of_module(name: str, project: Path) -> str:
    """Found without `sys.path`, which differs between the processes of one run."""
    root = project.resolve()
    own = [root, *(root / entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry)]
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(name, [str(folder) for folder in own])
    if spec and spec.origin:
        return portable(Path(spec.origin), root)
    return "installed" if PathFinder.find_spec(name, site.getsitepackages()) else ABSENT
