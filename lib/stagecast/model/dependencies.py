"""What a piece of user code depended on: the files that it read, and the packages that it imported.

Snakemake sees neither, so they are recorded while the code runs and checked again before each run.
"""

import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from stagecast.hashing import ABSENT, digest, file_hash
from stagecast.provenance import PACKAGE, is_framework_file, package_version

_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/run", "/usr/share/zoneinfo")


class Dependencies(BaseModel):
    """Names to hashes or versions. Paths inside the project or stagecast are relative, so both can move."""

    files: dict[str, str] = {}
    folders: dict[str, str] = {}
    packages: dict[str, str] = {}

    def changes(self, project: Path) -> list[str]:
        return [
            *(name for name, known in self.files.items() if file_hash(_locate(name, project)) != known),
            *(name for name, known in self.folders.items() if _listing(_locate(name, project)) != known),
            *(name for name, known in self.packages.items() if package_version(name) != known),
        ]


class Watcher:
    """Collects what Python opens and lists, through an audit hook, while `watching` is active."""

    def __init__(self, project: Path) -> None:
        self._project = project.resolve()
        self._events: set[tuple[str, str]] | None = None
        self._collected: dict[str, set[tuple[str, str]]] = {}
        sys.addaudithook(self._hear)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._events is None or event not in ("open", "os.listdir", "os.scandir"):
            return
        if isinstance(arguments[0], str | bytes | os.PathLike):
            written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            by_import = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
            if not by_import:
                kind = "written" if written else "file" if event == "open" else "folder"
                self._events.add((kind, os.path.abspath(os.fsdecode(arguments[0]))))  # noqa: PTH100

    @contextmanager
    def watching(self, group: str) -> Iterator[None]:
        before = set(sys.modules)
        self._events = events = self._collected.setdefault(group, set())
        try:
            yield
        finally:
            self._events = None
            events.update(("module", name) for name in set(sys.modules) - before)

    def dependencies(self, group: str) -> Dependencies:
        found = Dependencies()
        installed = [
            sysconfig.get_path("stdlib"),
            *site.getsitepackages(),
            site.getusersitepackages(),
            *_SYSTEM,
        ]
        events = self._collected.get(group, set())
        for kind, name in sorted(events):
            if kind == "module":
                owners = self._distributions.get(name.partition(".")[0], [])
                found.packages |= {owner: package_version(owner) for owner in owners if owner != "stagecast"}
                kind, name = "file", vars(sys.modules.get(name, object)).get("__file__") or ""
            path = Path(name)
            # An installed package goes by its version, unless it is one of stagecast's own models.
            is_foreign = any(map(path.is_relative_to, installed)) and not path.is_relative_to(PACKAGE)
            if not name or is_foreign or is_framework_file(path) or ("written", name) in events:
                continue
            if kind == "file" and path.is_file():
                found.files[self._portable(path)] = file_hash(path)
            elif kind == "folder" and path.is_dir() and name not in map(os.path.abspath, sys.path):
                found.folders[self._portable(path)] = _listing(path)
        return found

    @cached_property
    def _distributions(self) -> Mapping[str, list[str]]:
        return metadata.packages_distributions()

    def _portable(self, path: Path) -> str:
        if path.is_relative_to(PACKAGE):
            return f"stagecast:{path.relative_to(PACKAGE)}"
        return str(path.relative_to(self._project) if path.is_relative_to(self._project) else path)


def _locate(name: str, project: Path) -> Path:
    return PACKAGE / name.removeprefix("stagecast:") if name.startswith("stagecast:") else project / name


def _listing(folder: Path) -> str:
    return digest(sorted(path.name for path in folder.iterdir())) if folder.is_dir() else ABSENT
