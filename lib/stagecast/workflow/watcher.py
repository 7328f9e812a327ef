"""Noticing what a user's code reads while a job runs it. Snakemake sees none of that."""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import FrameType
from typing import Any

from stagecast.errors import StagecastError
from stagecast.hashing import file_hash
from stagecast.model import dependencies as measure
from stagecast.model.dependencies import GENERATED, Dependencies
from stagecast.provenance import PACKAGE, is_framework_file, package_identity
from stagecast.workflow.hooks import listening
from stagecast.workflow.imports import is_installed, is_own_code, reachable

ANYWHERE = "anywhere"  # what the user's code reads outside every named group
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/usr/share/zoneinfo/")
# Snakemake, Slurm and the shell set these for each job.
_JOB_VARIABLES = ("SLURM_", "SNAKEMAKE_", "STAGECAST_", "TMP", "TEMP", "CUDA_VISIBLE_DEVICES", "SHLVL", "OLDPWD")
# These read source files and caches while they compile or trace the user's code. No result depends on that.
_TOOLS = (
    "<frozen importlib",
    "/inspect.py",
    "/linecache.py",
    "/triton/",
    "/torch/_dynamo/",
    "/torch/_inductor/",
    "/torch/_subclasses/",
    "/torch/fx/",
)
# Packages whose native code opens files only through Python, or through the readers that the hooks wrap.
_WATCHABLE = {"torch", "functorch", "numpy", "scipy", "sklearn", "PIL", "safetensors", "yaml", "_yaml", "lzf", "triton"}
_WATCHABLE |= {"ml_dtypes", "onnx", "google", "pydantic_core", "markupsafe", "regex", "psutil", "spconv", "cumm"}
_WATCHABLE |= {"apsw", "lz4", "backports", "shapely", "charset_normalizer"}


@dataclass
class _Group:
    seen: Dependencies = field(default_factory=Dependencies)
    sources: set[Path] = field(default_factory=set)  # the user's files that were imported
    named: set[str] = field(default_factory=set)  # the modules given to `include_modules`
    imported: set[str] = field(default_factory=set)  # the modules that were first loaded in this group


class Watcher:
    """Sorts what is read into groups, such as "code" and "data", so that a job can depend on only some of it.

    Each file is hashed when it is first read, so that an edit during the job is not taken for the original.
    """

    def __init__(self, project: Path) -> None:
        self._project = project.resolve()
        self._environment = dict(os.environ)
        self._groups: dict[str, _Group] = defaultdict(_Group)
        self._current = ANYWHERE
        self._written: set[str] = set()
        self._busy = threading.local()

    @contextmanager
    def active(self) -> Iterator[None]:
        with listening(self._hear):
            yield

    @contextmanager
    def watching(self, group: str) -> Iterator[None]:
        """All that the block reads counts for `group`, also where it runs only installed code."""
        before = set(sys.modules)
        outer = self._current
        self._current = group
        try:
            yield
        finally:
            self._current = outer
            self._groups[group].imported |= set(sys.modules) - before

    def include_modules(self, group: str, names: Iterable[str]) -> None:
        """Modules that count with all that they could import, whenever they were loaded."""
        self._groups[group].named.update(names)

    def dependencies(self, group: str) -> Dependencies:
        """What the group has read so far, with all of the user's code that its modules could import."""
        noticed = self._groups[group]
        found = noticed.seen.model_copy(deep=True)
        imports = reachable(noticed.named, noticed.sources)
        found.files = {self._portable(file): self._first_hash(file) for file in imports.files} | found.files
        if self._written:
            self._measure_again(found)
        names = imports.names - {"stagecast"}
        found.modules = {name: measure.place_of_module(name, self._project) for name in names}
        found.packages = _packages(names)
        found.indirect_packages = _packages({name.partition(".")[0] for name in noticed.imported} - names)
        found.unwatched = sorted({*found.unwatched, *_unwatchable(names, noticed.imported)})
        return Dependencies(**{key: _sorted(value) for key, value in found})

    def _measure_again(self, found: Dependencies) -> None:
        """Take the code's own writes into account, or the next run would see them as changes."""
        for name in self._written & found.files.keys():
            found.files[name] = file_hash(measure.locate(name, self._project))
        for name in found.folders:
            found.folders[name] = measure.listing(measure.locate(name, self._project))
        for name in found.paths:
            found.paths[name] = measure.kind_of_path(measure.locate(name, self._project))

    def require_unchanged(self, planned: Iterable[Dependencies] = ()) -> None:
        """Files must be as this job first read them, and as planning did."""
        known = [*(each.files for each in planned), *(group.seen.files for group in self._groups.values())]
        for files in known:
            unwritten = {name: value for name, value in files.items() if name not in self._written}
            if changed := Dependencies(files=unwritten).changes(self._project):
                raise StagecastError(f"{changed[0]} changed while the workflow was running. Run it again.")

    def _hear(self, kind: str, subject: Any) -> None:
        # Hashing a file opens it, which would be heard in turn.
        is_own_read = getattr(self._busy, "value", False)
        if is_own_read or not isinstance(subject, str | bytes | os.PathLike):
            return
        self._busy.value = True
        try:
            if kind == "source" or self._is_users(sys._getframe(1)):
                self._note(kind, os.fsdecode(subject))
        except (OSError, ValueError):  # the code's own call is about to fail in the same way
            pass
        finally:
            self._busy.value = False

    def _is_users(self, frame: FrameType | None) -> bool:
        """Whether a read is the user's. The innermost frame with an owner decides, or else an open group does."""
        while frame:
            owner = _owner(frame.f_code.co_filename)
            if owner == "job":
                break
            if owner:
                return owner == "user"
            frame = frame.f_back
        return self._current != ANYWHERE

    def _note(self, kind: str, subject: str) -> None:
        group = self._groups[self._current]
        if kind == "unwatched":
            group.seen.unwatched.append(subject)
        elif kind == "variable":
            is_set_per_job = subject.startswith(_JOB_VARIABLES) or subject.endswith("_THREADS") or subject == "_"
            if not is_set_per_job:
                group.seen.variables[subject] = measure.variable_hash(subject, self._environment.get(subject))
        else:
            self._note_path(kind, Path(os.path.abspath(subject)), group)  # noqa: PTH100

    def _note_path(self, kind: str, path: Path, group: _Group) -> None:
        if is_installed(f"{path}/") or f"{path}/".startswith(_SYSTEM) or is_framework_file(path):
            return
        name = self._portable(path)
        if self._is_generated(kind, name):
            return
        if kind == "written":
            self._written.add(name)
        elif kind == "folder" and name not in group.seen.folders:
            group.seen.folders[name] = measure.listing(path)
        elif kind == "path" and name not in group.seen.paths and not self._project.is_relative_to(path):
            group.seen.paths[name] = measure.kind_of_path(path)
        elif kind in ("file", "source") and name not in group.seen.files:
            group.seen.files[name] = file_hash(path)
        if kind == "source":
            group.sources.add(path)

    @staticmethod
    def _is_generated(kind: str, name: str) -> bool:
        """Whether stagecast, Snakemake or Python made it. In results/, a file outside work/ may be the user's own."""
        parts = Path(name).parts
        if parts[:1] == ("results",):
            is_in_work = parts[2:3] == ("work",)  # results/<model>/work/
            return kind != "file" or is_in_work
        return bool(parts) and (parts[0] in GENERATED or "__pycache__" in parts)

    def _first_hash(self, file: Path) -> str:
        """The file's hash when any group read it, or else now."""
        name = self._portable(file)
        for group in self._groups.values():
            if name in group.seen.files:
                return group.seen.files[name]
        return file_hash(file)

    def _portable(self, path: Path) -> str:
        return measure.portable(path, self._project)


@cache
def _owner(file: str) -> str | None:
    """Whose code a file is: "user", "tool" or "job". None for any other library, which reads for its caller."""
    if not is_own_code(file) and any(tool in file for tool in _TOOLS):
        return "tool"
    if file == str(PACKAGE / "workflow" / "job.py"):
        return "job"
    # Every sample is read through transforms.py, even where no group is open, so its reads are the user's data.
    if is_own_code(file) or file == str(PACKAGE / "model" / "transforms.py"):
        return "user"
    return None


@cache
def installed_packages() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


def _packages(modules: Iterable[str]) -> dict[str, str]:
    owners = {owner for name in modules for owner in installed_packages().get(name, ())} - {"stagecast"}
    return {owner: package_identity(owner) for owner in owners}


def _unwatchable(named: set[str], imported: set[str]) -> set[str]:
    """The packages with native code of which we do not know what it reads."""
    loaded = [name for name in list(sys.modules) if name in imported or name.partition(".")[0] in named]
    native = set()
    for name in loaded:
        # Through `__dict__`, since asking a lazy module for an attribute can make it load.
        spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
        if spec and str(spec.origin).endswith(tuple(EXTENSION_SUFFIXES)):
            # The spec's name, since Cython also lists some of SciPy's modules under their last names alone.
            native.add(spec.name.partition(".")[0])
    # OpenCV loads its native part under the name of its package.
    native |= {"cv2"} & set(loaded)
    return native - _WATCHABLE - sys.stdlib_module_names


def _sorted(value: Any) -> Any:
    return dict(sorted(value.items())) if isinstance(value, dict) else value
