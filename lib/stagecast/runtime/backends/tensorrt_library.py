"""Loading TensorRT or TensorRT-RTX, with plugins, and keeping what it logs for error messages."""

from __future__ import annotations

import ctypes
import importlib
import logging
import re
import sys
from collections import deque
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from stagecast.errors import BackendError, PluginFileError
from stagecast.runtime.backends.target import RTX, Target

if TYPE_CHECKING:
    import tensorrt

T = TypeVar("T")
WARNING_MARK = "TensorRT: "
# These describe graphs that are sound, so they go only to a job's log.
_HARMLESS = re.compile(
    r"Unused Input|RemoveDeadLayers|Make sure (input|output) .* has Int64 binding|logger passed into .* differs"
)


class Library:
    """One per process and target: TensorRT keeps the first logger that it is given."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.is_rtx = target.package == RTX
        self.module: Any = importlib.import_module(target.package.replace("-", "_"))
        self._errors: deque[str] = deque(maxlen=6)
        errors = self._errors
        base = self.module.ILogger
        shown: set[str] = set()

        class Logger(base):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.ERROR):
                    errors.append(message.strip())
                elif severity == base.WARNING and message not in shown:
                    shown.add(message)
                    _warn(message)

        self.logger: tensorrt.ILogger = Logger()

    def load_plugins(self, libraries: Sequence[Path]) -> None:
        # A library registers its plugins when it is opened, so that comes before the registry starts.
        for path in libraries:
            try:
                ctypes.CDLL(str(existing_plugin(path).resolve()), mode=ctypes.RTLD_GLOBAL)
            except FileNotFoundError:
                raise
            except OSError as error:
                raise BackendError(f"tensorrt.plugin_libraries: {path} does not load: {error}") from error
        if libraries or not self.is_rtx:
            self.check(self.module.init_libnvinfer_plugins(self.logger, ""), "start the plugin registry")

    def check(self, result: T | None, action: str) -> T:
        """TensorRT reports failure by returning None or False, and the cause only to its logger."""
        if result is None or result is False:
            causes = [*dict.fromkeys(self._errors), self.target.support_warning()]
            if topk := re.search(r"ITopKLayer (\S+): .*K exceeds the maximum value allowed \((\d+)", str(causes)):
                action += f": node '{topk[1]}' keeps more than {int(topk[2]):,} values. Move it to a TorchStage"
            self.forget_errors()
            raise BackendError("\n  ".join([f"{self.target.package} could not {action}.", *filter(None, causes)]))
        return result

    def forget_errors(self) -> None:
        self._errors.clear()


def _warn(message: str) -> None:
    if _HARMLESS.search(message):
        logging.getLogger(__name__).info("TensorRT, harmless: %s", message)
    else:
        print(WARNING_MARK + message, file=sys.stderr)


def existing_plugin(path: Path) -> Path:
    if not path.is_file():
        raise PluginFileError(f"tensorrt.plugin_libraries: {path} does not exist.")
    return path


@cache
def library_for(target: Target) -> Library:
    return Library(target)
