"""A live model and its samples as files of a project, and the targets through which config reads them back."""

import hashlib
import io
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, BinaryIO

import cloudpickle
import torch

MODEL_TARGET, SAMPLES_TARGET = "stagecast.model.stored:read_model", "stagecast.model.samples:StoredSamples"
_CLASS_ID = re.compile(r"[0-9a-f]{32}")  # cloudpickle draws one for each class of a script or a notebook


def write_model(model: torch.nn.Module, stream: BinaryIO) -> None:
    """Classes of a script or a notebook go in whole. Others go in by name, and are imported again."""
    torch.save(model, stream, pickle_module=cloudpickle)


def read_model(path: str | Path, import_folders: Sequence[str] = ()) -> torch.nn.Module:
    """Like any pickle, the file runs code."""
    sys.path += [folder for folder in import_folders if folder not in sys.path]
    return torch.load(path, map_location="cpu", weights_only=False)


def identity_of(model: torch.nn.Module) -> str:
    """A hash that is the same for the same model in another process, as its pickle is not."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
                return f"{value.dtype} {value.shape} {hashlib.sha256(content.data).hexdigest()}"
            if isinstance(value, CodeType):  # without its file and line
                return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_argcount
            if type(value) is str:
                return ("" if _CLASS_ID.fullmatch(value) else value).encode(errors="surrogatepass").hex()
            is_set_of_names = isinstance(value, set | frozenset) and all(type(each) is str for each in value)
            return ascii(sorted(value)) if is_set_of_names else None

    Pickler(stream := io.BytesIO()).dump(model)
    return hashlib.sha256(stream.getvalue()).hexdigest()


def stored_path(target: str, args: Mapping[str, Any]) -> str | None:
    """The file or folder in the project that a target of this module reads."""
    return args.get("path") if target in (MODEL_TARGET, SAMPLES_TARGET) else None


def located(target: str, args: Mapping[str, Any], project: Path) -> Mapping[str, Any]:
    """A bundle can be loaded from any working directory."""
    name = stored_path(target, args)
    return {**args, "path": project / name} if name else args
