"""A model's stages: its own declaration or the graphs that were found, with config's overrides."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from stagecast.errors import ConfigError, DeclarationError
from stagecast.model.building import has_forward
from stagecast.model.chain import found_stage
from stagecast.model.config import StageOptions
from stagecast.model.found import FoundGraph
from stagecast.model.stages import GraphStage, Stage, validate_stages


def declared_stages(model: torch.nn.Module) -> tuple[Stage, ...] | None:
    build_stages = getattr(model, "build_stages", None)
    if build_stages is None:
        if not has_forward(model):
            raise DeclarationError(f"{type(model).__name__} needs a forward() or a build_stages() method.")
        return None
    stages = build_stages()
    if stages is None or isinstance(stages, Stage):
        raise DeclarationError(f"{type(model).__name__}.build_stages() must return a list of stages.")
    return validate_stages(stages)


def with_options(stages: Sequence[Stage], options: Mapping[str, StageOptions]) -> tuple[Stage, ...]:
    """Options for an unknown stage are ignored here; planning reports them, with the file's name."""
    return tuple(
        _overridden(stage, options[stage.name]) if isinstance(stage, GraphStage) and stage.name in options else stage
        for stage in stages
    )


def _overridden(stage: GraphStage, options: StageOptions) -> GraphStage:
    axes = {**stage.onnx_dynamic_axes, **options.dynamic_axes}
    # A capacity follows its axis to the name that config gives it, and is dropped if config makes that axis fixed.
    new_names = {
        old: axes[tensor].get(axis) for tensor, named in stage.onnx_dynamic_axes.items() for axis, old in named.items()
    }
    capacities = {}
    for old, capacity in stage.capacities.items():
        if new := new_names[old]:
            capacities[new] = capacity
    layouts = options.model_dump(include={"half_borders", "channels_last"}, exclude_none=True)
    try:
        return dataclasses.replace(stage, onnx_dynamic_axes=axes, capacities=capacities, **layouts)
    except DeclarationError as error:
        raise ConfigError(f"stages.{stage.name}: {error}") from None


def rebuild_stages(
    model: torch.nn.Module, options: Mapping[str, StageOptions], found: Mapping[str, FoundGraph]
) -> tuple[Stage, ...]:
    """The stages in a later job. `found` are the graphs that planning found, if the model declares none."""
    stages = declared_stages(model) or [found_stage(model, name, graph) for name, graph in found.items()]
    return with_options(stages, options)
