"""A job's log: what the library logs, what the job prints, and how it ended."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from stagecast.runtime.backends.tensorrt_library import WARNING_MARK

_STDOUT, _STDERR = 1, 2


@contextmanager
def logging_to(log: Path, with_output: bool) -> Iterator[None]:
    """Start the log anew. `with_output` sends there all that is printed, by native code too."""
    log.write_bytes(b"")
    library = logging.getLogger("stagecast")
    with log.open("a", encoding="utf-8") as stream, ExitStack() as stack:
        handler = logging.StreamHandler(stream)
        library.setLevel(logging.INFO)
        library.addHandler(handler)
        stack.callback(library.removeHandler, handler)
        if with_output:
            stack.enter_context(_redirected(_STDOUT, stream))
            stack.enter_context(_redirected(_STDERR, stream))
        yield


def add_to_log(log: Path, text: str) -> None:
    with log.open("a", encoding="utf-8") as stream:
        print(text, file=stream)


def warnings_in(log: Path) -> list[str]:
    """Those that a user should see."""
    try:
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return []
    return [line for line in lines if line.startswith(WARNING_MARK)]


@contextmanager
def _redirected(descriptor: int, stream: TextIO) -> Iterator[None]:
    original = os.dup(descriptor)
    os.dup2(stream.fileno(), descriptor)
    try:
        yield
    finally:
        with suppress(OSError):  # the disk may be full
            sys.stdout.flush()
            sys.stderr.flush()
        os.dup2(original, descriptor)
        os.close(original)
