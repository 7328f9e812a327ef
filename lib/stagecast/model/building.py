"""Building the configured model and giving it weights."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stagecast.errors import ConfigError, DataError
from stagecast.model import extensions, import_paths
from stagecast.model.checkpoints import TrainedRanges, load_strictly, read_checkpoint, read_meta, read_trained_ranges
from stagecast.model.config import Checkpoint, Factory
from stagecast.model.nesting import plain
from stagecast.model.stored import located


def build_model(factory: Factory, project: Path, weights: Path | None = None, seed: int = 0) -> torch.nn.Module:
    # Seeded, so that buffers outside the state dict come out the same in every job.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = import_paths.call(factory.target, located(factory.target, factory.args, project), project)
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"model.target '{factory.target}' gave a {type(model).__name__}, not a torch Module.")
    for adapter in extensions.adapters():
        import_paths.resolve(adapter, project)(model)
    if weights:
        load_strictly(model, read_checkpoint(weights), weights)
    return model.eval()


def load_checkpoint(
    model: torch.nn.Module,
    checkpoint: Checkpoint,
    project: Path,
    around_user_code: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> TrainedRanges:
    """Give the model config's weights, unless it has its own. Returns the ranges that QAT stored with them."""
    if not checkpoint.path:
        return {}
    path = project / Path(checkpoint.path).expanduser()
    weights = read_checkpoint(path, checkpoint.key, checkpoint.rename)
    converters = [checkpoint.convert] if checkpoint.convert else _converters_of_layers(model)
    with around_user_code():
        for converter in converters:
            convert = import_paths.resolve(converter, project)
            if "meta" in inspect.signature(convert).parameters:
                weights = convert(weights, model, meta=read_meta(path))
            else:
                weights = convert(weights, model)
    load_strictly(model, weights, path)
    return read_trained_ranges(path)


def _converters_of_layers(model: torch.nn.Module) -> list[str]:
    """A layer may name a function that reads other libraries' layouts of its weights."""
    return sorted({str(each.checkpoint_converter) for each in model.modules() if hasattr(each, "checkpoint_converter")})


def has_forward(model: torch.nn.Module) -> bool:
    return type(model).forward is not torch.nn.Module.forward


def forward_arguments(model: torch.nn.Module, names: Iterable[str]) -> dict[str, str | int]:
    """Which sample entries `forward` takes: each with its keyword, or else its position."""
    entries = list(names)
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = [p.name for p in named if p.default is p.empty]
    matching = [p.name for p in named if p.name in entries]
    if matching and set(required) <= set(matching):
        return {name: name for name in matching}
    if not named and any(p.kind is p.VAR_KEYWORD for p in parameters):
        return {name: name for name in entries}
    if len(entries) == 1 and len(required) <= 1:
        return {entries[0]: 0}
    raise DataError(
        f"{type(model).__name__}.forward takes ({', '.join(p.name for p in named)}), but a sample holds "
        f"({', '.join(entries)}). Name the sample's entries after the parameters."
    )


def forward_inputs(model: torch.nn.Module, sample: Mapping[str, Any]) -> dict[str, Any]:
    return {name: sample[name] for name in forward_arguments(model, sample)}


def call_forward(model: torch.nn.Module, inputs: Mapping[str, Any]) -> Any:
    arguments = forward_arguments(model, inputs)
    positional = [inputs[name] for name, place in arguments.items() if isinstance(place, int)]
    keywords = {name: inputs[name] for name, place in arguments.items() if isinstance(place, str)}
    return model(*positional, **keywords)


def as_predictions(returned: Any) -> Any:
    """What `forward` returned, in the same nesting. A bare tensor, and those of a flat tuple, get names."""
    if isinstance(returned, torch.Tensor | np.ndarray):
        return {"output": returned}
    result = plain(returned)
    if isinstance(result, tuple | list) and result and all(isinstance(each, torch.Tensor) for each in result):
        return {f"output_{place}": each for place, each in enumerate(result)}
    return result


def is_batchnorm(module: torch.nn.Module) -> bool:
    """torch's base class is private, but other libraries derive their own BatchNorm layers from it."""
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def batchnorm_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_batchnorm(module)]
