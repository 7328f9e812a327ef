"""Building the configured model and giving it weights."""

import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from stagecast.config.schema import Factory
from stagecast.errors import ConfigError, DataError
from stagecast.loading import targets
from stagecast.loading.checkpoints import load_strictly, read_checkpoint


def build_model(factory: Factory, project: Path, weights: Path | None = None, seed: int = 0) -> torch.nn.Module:
    # Seeded, so that buffers outside the state dict come out the same in every job.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = targets.call(factory.target, factory.args, project)
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"model.target '{factory.target}' gave a {type(model).__name__}, not a torch Module.")
    if weights:
        load_strictly(model, read_checkpoint(weights), weights)
    return model.eval()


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


def call_forward(model: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> Any:
    arguments = forward_arguments(model, inputs)
    positional = [inputs[name] for name, place in arguments.items() if isinstance(place, int)]
    return model(*positional, **{name: inputs[name] for name, place in arguments.items() if place == name})


def batchnorm_layers(model: torch.nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]
