"""Hooks that report what Python code reads. Python audits opening and listing; the rest is wrapped."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from multiprocessing.process import BaseProcess
from types import CodeType, ModuleType
from typing import Any
from unittest import mock

from stagecast.workflow.imports import is_own_code

Listener = Callable[[str, Any], None]

_UNWATCHED_EVENTS = {
    "subprocess.Popen": "another program",
    "os.system": "another program",
    "os.posix_spawn": "another program",
    "os.fork": "another process",
    "socket.connect": "the network",
    "sqlite3.connect": "sqlite3",
    "ctypes.dlopen": "ctypes",
}
# Functions that open their first argument in native code, which Python does not audit.
_NATIVE_READERS = {
    "safetensors": ["safe_open"],
    "safetensors.torch": ["safe_open"],
    "safetensors.numpy": ["safe_open"],
    "torch": ["from_file"],
    "torch.jit": ["load"],
    "cv2": ["imread", "imreadmulti", "VideoCapture"],
    "h5py.h5f": ["open"],
}
_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Call `listener(kind, subject)` for each thing that the block touches. The kinds are:

    - `file`: a file was opened for reading. `written`: it was opened to be replaced.
    - `source`: a module of the user's own was imported from this file.
    - `folder`: a folder was listed. `path`: the code asked whether a path exists, or what it is.
    - `variable`: an environment variable was read.
    - `unwatched`: the code used something whose reads cannot be seen, such as another program.
    """
    _start_auditing()
    with ExitStack() as stack:

        def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
            stack.enter_context(mock.patch.object(owner, name, wrapper(getattr(owner, name))))

        for name in ("stat", "lstat", "access", "readlink"):
            wrap(os, name, partial(_reporting, "path"))
        wrap(BaseProcess, "start", _starting)
        wrap(type(os.environ), "__getitem__", _reading)
        wrap(SourceFileLoader, "get_code", _compiling)
        wrap(SourceFileLoader, "exec_module", _executing)
        wrap(ExtensionFileLoader, "exec_module", _executing)
        for package in (*_NATIVE_READERS, "apsw"):
            _wrap_native_readers(package)
        _listeners.append(listener)
        stack.callback(_listeners.pop)
        yield


def _report(kind: str, subject: Any) -> None:
    if _listeners:
        _listeners[-1](kind, subject)


@cache
def _start_auditing() -> None:
    sys.addaudithook(_audit)  # it cannot be removed again


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, flags = arguments[0], arguments[2]
        is_replaced = flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
        _report("written" if is_replaced else "file", path)
    elif event in ("os.listdir", "os.scandir"):
        _report("folder", "." if arguments[0] is None else arguments[0])
    elif event in _UNWATCHED_EVENTS:
        _report("unwatched", _UNWATCHED_EVENTS[event])


def _reporting(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function whose first argument is a path."""

    @wraps(function, updated=())
    def reporting(*arguments: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None:
            path = arguments[0] if arguments else options.get("filename", options.get("path"))
            _report(kind, path)
        return function(*arguments, **options)

    reporting.is_reporting = True  # type: ignore[attr-defined]
    return reporting


def _starting(start: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
    """Before Python 3.14, nothing is audited when multiprocessing spawns an interpreter."""

    def starting(process: BaseProcess) -> None:
        _report("unwatched", "another process")
        start(process)

    return starting


def _reading(get_item: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def reading(environment: Any, name: Any) -> Any:
        _report("variable", os.fsdecode(name))
        return get_item(environment, name)

    return reading


def _compiling(get_code: Callable[..., CodeType | None]) -> Callable[..., CodeType | None]:
    def compiling(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = os.path.abspath(loader.path)  # noqa: PTH100
        if not is_own_code(path):
            return get_code(loader, name)
        # Compile the source itself. Python checks cached bytecode by size and whole seconds, and can miss a quick edit.
        _report("source", path)
        return loader.source_to_code(loader.get_data(path), path)

    return compiling


def _executing(exec_module: Callable[..., None]) -> Callable[..., None]:
    def executing(loader: Any, module: ModuleType) -> None:
        exec_module(loader, module)
        _wrap_native_readers(module.__name__)

    return executing


def _report_database(connection: Any) -> None:
    """SQLite keeps the latest changes in a log beside the file."""
    if connection.filename:
        _report("file", connection.filename)
        _report("file", f"{connection.filename}-wal")


def _wrap_native_readers(package: str) -> None:
    """Wrap the readers of a package that has finished loading.

    The wrappers are never removed, since other modules may have imported them by name.
    """
    if package == "apsw":  # the SQLite binding, which has hooks of its own
        hooks = getattr(sys.modules.get("apsw"), "connection_hooks", None)
        if hooks is not None and _report_database not in hooks:
            hooks.append(_report_database)
    for module_name, names in _NATIVE_READERS.items():
        if not f"{module_name}.".startswith(f"{package}."):
            continue
        module = sys.modules.get(module_name)
        for name in names:
            function = vars(module).get(name) if module else None
            if function and not hasattr(function, "is_reporting"):
                setattr(module, name, _reporting("file", function))
