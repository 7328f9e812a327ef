"""Every module that some source could import, also in a function that runs only on a GPU."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from stagecast.provenance import PACKAGE, is_framework_file

_INSTALLED = tuple(
    f"{folder}/"
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


def is_installed(path: str) -> bool:
    """Such a file is tracked by its package's version. stagecast's models are tracked by content wherever they lie."""
    in_a_library = path.startswith(_INSTALLED) or "/site-packages/" in path
    return in_a_library and not path.startswith(f"{PACKAGE}/")


def is_own_code(path: str) -> bool:
    return path.startswith("/") and not is_installed(path) and not is_framework_file(path)


def is_stored_code(path: str) -> bool:
    """cloudpickle keeps the line numbers of a class from a script or a notebook, but gives it this file name."""
    return path == "<dynamic-code>"


def place_in_code(path: str, line: int | None, function: str) -> str:
    """As `file:line`, for a message."""
    file = f"<{function} in your script or notebook>" if is_stored_code(path) else path.removeprefix(f"{Path.cwd()}/")
    return f"{file}:{line}"


@dataclass
class Imports:
    files: set[Path] = field(default_factory=set)  # of the user's own
    names: set[str] = field(default_factory=set)  # at the top level, found or not
    followed: set[str] = field(default_factory=set)  # whole dotted names, so that each is looked up once


def reachable(modules: Iterable[str], files: Iterable[Path]) -> Imports:
    """Follow the import statements of these modules and files through the user's own code, without running any."""
    found = Imports()
    pending = list(files)
    for name in modules:
        pending += _files_of(name, found)
    seen = set()
    while pending:
        file = pending.pop()
        if file in seen:
            continue
        seen.add(file)
        if is_own_code(str(file)) and file.is_file():
            found.files.add(file)
            pending += _imported_by(file, found)
    return found


def _imported_by(file: Path, found: Imports) -> Iterator[Path]:
    for level, name in _imports_in(file.read_bytes()):
        if level:
            yield from _files_below([file.parents[level - 1]], name.split("."))
        else:
            yield from _files_of(name, found)


@cache
def _imports_in(source: bytes) -> list[tuple[int, str]]:
    """Each dotted name that may be a module, after the number of dots that make it relative."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a compiled module, or one that nothing can import
        return []
    imports = []
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            imports += [(node.level, prefix + alias.name) for alias in node.names]
    return imports


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but quicker: it skips expressions, which are most nodes and hold no import."""
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, block, ()):
            yield child
            yield from _statements(child)


def _files_of(name: str, found: Imports) -> Iterator[Path]:
    """The module's file and those of its packages. Nothing is imported."""
    if name in found.followed:
        return
    found.followed.add(name)
    top, *rest = name.split(".")
    # A class that was pickled by value still names the script that defined it.
    if top == "__main__" or (top in sys.stdlib_module_names and not _is_shadowed(top)):
        return
    found.names.add(top)
    try:
        spec = find_spec(top)
    except ValueError:  # a module that was made in memory
        return
    if spec is None:
        return
    if spec.origin:
        if is_installed(spec.origin):
            return
        yield Path(spec.origin).absolute()
    folders = [Path(each).absolute() for each in spec.submodule_search_locations or ()]
    yield from _files_below(folders, rest)


def _is_shadowed(name: str) -> bool:
    """Whether a module of the user's has taken this name from the standard library."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return is_own_code(file or "")


def _files_below(folders: list[Path], parts: list[str]) -> Iterator[Path]:
    """Every file that could hold the dotted name `parts` or one of its packages, whether or not it exists."""
    for folder in folders:
        for part in parts:
            yield folder / f"{part}.py"
            folder /= part
            yield folder / "__init__.py"
