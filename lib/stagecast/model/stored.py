"""A live model and its samples as files of a project, and the targets through which config reads them back."""

import hashlib
import io
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, BinaryIO

import cloudpickle
import torch

MODEL_TARGET = "stagecast.model.stored:read_model"
SAMPLES_TARGET = "stagecast.model.samples:StoredSamples"
_CLASS_ID = re.compile(r"[0-9a-f]{32}")  # cloudpickle draws one for each class of a script or a notebook


def write_model(model: torch.nn.Module, stream: BinaryIO) -> None:
    """Classes from a script or a notebook are pickled with their code. Others are pickled by name, to be imported."""
    with _pickling_unimportable_modules():
        torch.save(model, stream, pickle_module=cloudpickle)


def import_folder(name: str, file: str) -> Path | None:
    """The folder in which `import name` finds that file. None if the file was loaded under another name."""
    path = Path(file)
    if path.name.partition(".")[0] == name:
        return path.parent
    if path.stem == "__init__" and path.parent.name == name:
        return path.parents[1]
    return None


def top_level_modules() -> Iterator[tuple[str, ModuleType, str]]:
    """Those that this process has loaded from files, each with its name and its file."""
    for name, module in list(sys.modules.items()):
        members = getattr(module, "__dict__", {})
        is_top_level = "." not in name and name != "__main__" and members.get("__name__") == name
        if is_top_level and isinstance(members.get("__file__"), str):
            yield name, module, members["__file__"]


@contextmanager
def _pickling_unimportable_modules() -> Iterator[None]:
    """Pickle the code of each module that was loaded under another name than its file's, and so cannot be imported."""
    with ExitStack() as stack:
        for name, module, file in top_level_modules():
            if import_folder(name, file) is None:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def read_model(path: str | Path, import_folders: Sequence[str] = ()) -> torch.nn.Module:
    """Like any pickle, the file runs code."""
    sys.path += [folder for folder in import_folders if folder not in sys.path]
    return torch.load(path, map_location="cpu", weights_only=False)


def identity_of(model: torch.nn.Module) -> str:
    """A hash that is the same for the same model in another process. A hash of its pickle would not be."""
    stream = io.BytesIO()
    with _pickling_unimportable_modules():
        _StablePickler(stream).dump(model)
    return hashlib.sha256(stream.getvalue()).hexdigest()


class _StablePickler(cloudpickle.Pickler):
    """Writes a stand-in for each value whose pickle differs between processes. The result can only be hashed."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return f"{value.dtype} {value.shape} {hashlib.sha256(content.data).hexdigest()}"
        if isinstance(value, CodeType):  # without its file and line
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_argcount
        if type(value) is str:  # pickle writes two equal strings differently if they are one object
            text = "" if _CLASS_ID.fullmatch(value) else value
            return text.encode(errors="surrogatepass").hex()
        if isinstance(value, set | frozenset) and all(type(each) is str for each in value):
            return ascii(sorted(value))
        return None


def stored_path(target: str, args: Mapping[str, Any]) -> str | None:
    """The file or folder in the project that a target of this module reads."""
    return args.get("path") if target in (MODEL_TARGET, SAMPLES_TARGET) else None


def located(target: str, args: Mapping[str, Any], project: Path) -> Mapping[str, Any]:
    """A target's arguments with the stored path made to start at the project, so that a bundle loads from anywhere."""
    name = stored_path(target, args)
    return {**args, "path": project / name} if name else args
