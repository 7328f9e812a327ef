"""Reading weights without running code, and loading them strictly."""

import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
from pydantic import Field, TypeAdapter, ValidationError

from stagecast.atomic import replacing
from stagecast.errors import CheckpointError, choices
from stagecast.model.torch_files import read_torch_file

Tensors = dict[str, torch.Tensor]
TrainedRanges = dict[str, dict[str, float]]  # by stage and module, the magnitude at which QAT clipped its input
RANGES_KEY = "stagecast.int8_ranges.v1"  # in a safetensors file's metadata
_Range = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_WRAPPER = re.compile(r"^module\.|_orig_mod\.")


def read_checkpoint(path: Path, key: str | None = None, rename: Sequence[tuple[str, str | None]] = ()) -> Tensors:
    """The state dict at the dotted `key`, with each regular expression of `rename` replaced, or dropped if None."""
    weights = _state_dict(_read_file(path), key, path)
    old_keys: dict[str, str] = {}
    for old in weights:
        new = _renamed(str(old), rename)
        if new is None:
            continue
        if new in old_keys:
            raise CheckpointError(f"checkpoint {path}: rename gives both {old_keys[new]} and {old} the name {new}.")
        old_keys[new] = old
    return {new: weights[old] for new, old in old_keys.items()}


def _renamed(key: str, rename: Sequence[tuple[str, str | None]]) -> str | None:
    for pattern, replacement in rename:
        if replacement is not None:
            key = re.sub(pattern, replacement, key)
        elif re.search(pattern, key):
            return None
    return key


def _read_file(path: Path) -> object:
    if not path.is_file():
        raise CheckpointError(f"checkpoint {path} does not exist. Paths start at the project's folder.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return read_torch_file(path, skip_objects=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"checkpoint {path} is damaged, or holds Python objects that could run code when loaded. "
            "Save the weights alone: torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # each format's parser fails in its own way
        raise CheckpointError(f"checkpoint {path} is damaged or not a checkpoint: {error}") from error


def _state_dict(content: Any, key: str | None, path: Path) -> Mapping[str, Any]:
    parts = key.split(".") if key else []
    for part in parts:
        if not isinstance(content, Mapping) or part not in content:
            valid = map(str, content) if isinstance(content, Mapping) else ()
            raise CheckpointError(f"checkpoint {path} has no key '{part}'. {choices(part, valid)}")
        content = content[part]
    if not isinstance(content, Mapping):
        raise CheckpointError(f"checkpoint {path} holds no state dict there. Save model.state_dict(), not the model.")
    if key:
        return content
    if "state_dict" in content:  # Lightning and MMEngine
        return _state_dict(content, "state_dict", path)
    if nested := [str(name) for name, value in content.items() if isinstance(value, Mapping)]:
        raise CheckpointError(f"checkpoint {path} holds {', '.join(nested)}. Name the weights with checkpoint.key.")
    return content


def _without_wrappers(weights: Tensors, expected: Mapping[str, object]) -> Tensors:
    """DataParallel and torch.compile put their own name into each key."""
    fitted: Tensors = {}
    for key, value in weights.items():
        name = key
        while name not in expected and _WRAPPER.search(name):
            name = _WRAPPER.sub("", name, count=1)
        is_wanted = name in expected and name not in weights and name not in fitted
        fitted[name if is_wanted else key] = value
    return fitted


def load_strictly(model: torch.nn.Module, weights: Tensors, origin: Path) -> None:
    expected = model.state_dict()
    weights = _without_wrappers(weights, expected)
    # A step counter that inference never reads, and that older checkpoints lack.
    weights = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")} | weights
    shared = {key: value for key, value in weights.items() if key in expected}
    problems = {
        "missing from the file": [key for key in expected if key not in weights],
        "not in the model": [str(key) for key in weights if key not in expected],
        "of another shape": [
            f"{key} (file {list(getattr(value, 'shape', ()))}, model {list(expected[key].shape)})"
            for key, value in shared.items()
            if getattr(value, "shape", None) != expected[key].shape
        ],
        "holding NaN": [key for key, value in shared.items() if torch.is_tensor(value) and value.isnan().any()],
    }
    lines = [f"  {len(keys)} {kind}: {_some(keys)}" for kind, keys in problems.items() if keys]
    if lines:
        raise CheckpointError(
            "\n".join([f"checkpoint {origin} does not fit the model. Keys:", *lines])
            + "\nCheck that model.args describes the network that was trained. checkpoint.rename maps other names."
        )
    model.load_state_dict(weights, strict=True)


def read_meta(path: Path) -> Mapping[str, Any]:
    """The checkpoint's entry `meta`, in which MMEngine stores the training config. Empty if it has none."""
    content = _read_file(path)
    meta = content.get("meta") if isinstance(content, Mapping) else None
    return meta if isinstance(meta, Mapping) else {}


def read_trained_ranges(path: Path) -> TrainedRanges:
    if path.suffix != ".safetensors":
        return {}
    with safetensors.safe_open(path, "pt") as file:
        stored = (file.metadata() or {}).get(RANGES_KEY, "{}")
    try:
        return TypeAdapter(dict[str, dict[str, _Range]]).validate_json(stored)
    except ValidationError as error:
        raise CheckpointError(f"checkpoint {path}: its metadata {RANGES_KEY} is damaged. Run QAT again.") from error


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    plain: Tensors = {}
    storages = set()
    for name, tensor in tensors.items():
        # safetensors refuses views and tied weights, so those get memory of their own.
        storage = tensor.untyped_storage()
        is_alone = storage.data_ptr() not in storages and storage.nbytes() == tensor.nbytes and tensor.is_contiguous()
        storages.add(storage.data_ptr())
        on_host = tensor.detach().cpu()
        plain[name] = on_host if is_alone else on_host.clone(memory_format=torch.contiguous_format)
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(plain, metadata))


def _some(keys: list[str], most: int = 12) -> str:
    return ", ".join(keys[:most]) + (", ..." if len(keys) > most else "")
