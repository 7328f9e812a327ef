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
    folders: dict[str, str] = {}  # those that were listed, each with a hash of its entries
    paths: dict[str, str] = {}  # those that were tested for, each a file, a folder or absent
    modules: dict[str, str] = {}  # where an import finds each
    variables: dict[str, str] = {}  # of the environment; hashed, since they may be secrets
    packages: dict[str, str] = {}  # those that the code itself imports
    indirect_packages: dict[str, str] = {}
    unwatched: list[str] = []  # ways to read that cannot be followed

    def changes(self, project: Path) -> list[str]:
        """What differs now, each named once and for a user to read."""
        return list(dict.fromkeys(self._changes(project)))

    def _changes(self, project: Path) -> Iterator[str]:
        # For each kind: how a change is worded, the recorded values, and how to get the present one.
        kinds: list[tuple[str, dict[str, str], Callable[[str], str]]] = [
            ("{}", self.files, lambda name: file_hash(locate(name, project))),
            ("the listing of {}", self.folders, lambda name: listing(locate(name, project))),
            ("{}", self.paths, lambda name: kind_of_path(locate(name, project))),
            ("the place of module {}", self.modules, partial(place_of_module, project=project)),
            ("${}", self.variables, lambda name: variable_hash(name, os.environ.get(name))),
            ("{}", self.packages | self.indirect_packages, package_identity),
        ]
        for wording, recorded, present in kinds:
            for name, value in recorded.items():
                if present(name) != value:
                    yield wording.format(name)

    def content(self) -> "Dependencies":
        """Only the files and packages, which are the same wherever the project lies and whichever process read them."""
        return Dependencies(files=self.files, packages=self.packages)


def portable(path: Path, project: Path) -> str:
    """The name under which a path is recorded. `locate` is the inverse."""
    if path.is_relative_to(PACKAGE):
        return f"{IN_PACKAGE}{path.relative_to(PACKAGE)}"
    return str(path.relative_to(project) if path.is_relative_to(project) else path)


def locate(name: str, project: Path) -> Path:
    return PACKAGE / name.removeprefix(IN_PACKAGE) if name.startswith(IN_PACKAGE) else project / name


def listing(folder: Path) -> str:
    if not folder.is_dir():
        return ABSENT
    names = {path.name for path in folder.iterdir()}
    return digest(sorted(names - GENERATED))


def kind_of_path(path: Path) -> str:
    if path.is_dir():
        kind = "folder"
    elif path.exists():
        kind = "file"
    else:
        kind = ABSENT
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
