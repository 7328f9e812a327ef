"""Reading what `torch.save` wrote, without running code.

Torch 2.16 does that only for its zip format, but many published checkpoints have the format before it. Such a file is
five pickles in a row: three of a header, the content, and the keys of its storages. Each storage's length and bytes
follow.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
LENGTH_BYTES = 8
_STORAGE_TYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


class _Inert:
    """Stands for any class or function that a training framework pickled beside the weights."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _InertMapping:
    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()  # torch's unpickler sets items only on the plain kinds


def _placeholder(name: str) -> type:
    return _InertMapping if "dict" in name.lower() else _Inert


def read_torch_file(path: Path, skip_objects: bool = False) -> Any:
    """The content, on the CPU. An object of another class raises UnpicklingError, unless `skip_objects` is set."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return _read_legacy(file, skip_objects)
    unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path) if skip_objects else []
    placeholders: list[Any] = [(_placeholder(name), name) for name in unknown]
    with torch.serialization.safe_globals(placeholders):
        return torch.load(path, map_location="cpu", weights_only=True)


def _read_legacy(file: IO[bytes], skip_objects: bool) -> Any:
    storages: dict[str, torch.Tensor] = {}

    def next_pickle() -> Any:
        return _LegacyUnpickler(file, storages, skip_objects).load()

    if next_pickle() != LEGACY_MAGIC:
        raise pickle.UnpicklingError("torch.save did not write this file")
    _version, _machine, content, keys = (next_pickle() for _ in range(4))
    if set(keys) != storages.keys():
        raise pickle.UnpicklingError("the file lacks the values of a tensor")
    for key in keys:
        storage = storages[key]
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        values = file.read(storage.nbytes)
        if length != len(storage) or len(values) != storage.nbytes:
            raise pickle.UnpicklingError("the values of a tensor are cut off")
        storage.view(torch.uint8).numpy().data[:] = values
    return content


class _LegacyUnpickler(pickle.Unpickler):
    """It imports nothing. Its tensors are views of `storages`, which it leaves for the caller to fill."""

    def __init__(self, file: IO[bytes], storages: dict[str, torch.Tensor], skip_objects: bool) -> None:
        super().__init__(file, encoding="latin1")  # for files from Python 2
        self._storages = storages
        self._skip_objects = skip_objects

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        known = _STORAGE_TYPES | {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor": _view,
            "torch._utils._rebuild_tensor_v2": _view,
            "torch._utils._rebuild_parameter": _first,
        }
        if path in known:
            return known[path]
        if not self._skip_objects:
            raise pickle.UnpicklingError(f"the file holds an object of {path}")
        return _placeholder(path)

    def persistent_load(self, saved: Any) -> Any:
        kind, *fields = saved
        if kind != "storage":  # the class of a module that was saved whole
            return fields[0]
        dtype, key, _device, length, window = fields
        if key not in self._storages:
            self._storages[key] = torch.empty(length, dtype=dtype)
        if window:
            raise pickle.UnpicklingError("the file holds a view of a storage, as torch before 0.4 wrote")
        return self._storages[key]


def _view(storage: torch.Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object) -> Any:
    return torch.as_strided(storage, shape, strides, offset)  # it checks the bounds


def _first(tensor: torch.Tensor, *_: object) -> torch.Tensor:
    return tensor
