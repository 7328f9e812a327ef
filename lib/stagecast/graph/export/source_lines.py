"""The line of the user's model at which an export failed."""

import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from stagecast.provenance import is_framework_file

Place = tuple[str, int]

TOOLS = {"torch", "onnx", "onnx_ir", "onnxscript", "sympy", "numpy"}
# A stack as text, which is how both exporters keep it on a node: Python's form, and TorchScript's.
PYTHON_FRAME = re.compile(r'File "(.+)", line (\d+)')
SCRIPT_FRAME = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)


def users_line(error: BaseException) -> str | None:
    """The innermost line that belongs neither to torch nor to stagecast, as `file:line` and its text."""
    for file, line in _places(error):
        if _is_users(Path(file)):
            return f"{file}:{line}\n    {linecache.getline(file, line).strip()}"
    return None


def _places(error: BaseException) -> Iterator[Place]:
    """From the innermost outwards."""
    if error.__cause__:
        yield from _places(error.__cause__)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        yield from _places_of_node(frame)
        yield frame.f_code.co_filename, line


def _places_of_node(frame: FrameType) -> Iterator[Place]:
    """An operator is translated after the model has returned, so only its node knows who called it."""
    node = frame.f_locals.get("node")
    frames = []
    meta = getattr(node, "meta", None)
    if isinstance(meta, dict):
        frames = PYTHON_FRAME.findall(meta.get("stack_trace") or "")[::-1]
    elif node is not None and hasattr(node, "sourceRange"):
        frames = SCRIPT_FRAME.findall(node.sourceRange())
    for file, line in frames:
        if Path(file).name == "exporter.py" and Path(file).parent == Path(__file__).parent:
            return  # the frames beyond this one only started the export
        yield file, int(line)


def _is_users(file: Path) -> bool:
    if not file.is_file() or is_framework_file(file.resolve()):
        return False
    for folder in file.parents:
        if folder.name in ("site-packages", "dist-packages"):
            return file.relative_to(folder).parts[0] not in TOOLS
    return not file.is_relative_to(sysconfig.get_path("stdlib"))
