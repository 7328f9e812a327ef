"""Reading weights without running code, and loading them strictly."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from stagecast.artifacts.atomic import replacing
from stagecast.errors import CheckpointError

Tensors = dict[str, torch.Tensor]


def read_checkpoint(path: Path) -> Tensors:
    if not path.is_file():
        raise CheckpointError(f"checkpoint {path} does not exist. Paths start at the project's folder.")
    content: object
    try:
        if path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"checkpoint {path} is damaged, or holds Python objects that could run code when loaded. "
            "Save the weights alone: torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # each format's parser fails in its own way
        raise CheckpointError(f"checkpoint {path} is damaged or not a checkpoint: {error}") from error
    if isinstance(content, Mapping):
        content = content.get("state_dict", content)
    if not isinstance(content, Mapping):
        raise CheckpointError(f"checkpoint {path} holds a {type(content).__name__}; expected a state dict.")
    return dict(content)


def load_strictly(model: torch.nn.Module, weights: Tensors, origin: Path) -> None:
    expected = model.state_dict()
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
            + "\nCheck that model.args describes the network that was trained."
        )
    model.load_state_dict(weights, strict=True)


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    # safetensors refuses views and tied weights, so each tensor gets memory of its own.
    plain = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(plain))


def _some(keys: list[str], most: int = 12) -> str:
    return ", ".join(keys[:most]) + (", ..." if len(keys) > most else "")
