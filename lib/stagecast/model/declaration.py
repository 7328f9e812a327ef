"""A model's stages: its own declaration, or one graph if it has none, with config's overrides."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from stagecast.errors import ConfigError, DeclarationError
from stagecast.model.building import call_forward, forward_arguments, has_forward
from stagecast.model.config import StageOptions
from stagecast.model.stages import GraphStage, Stage, validate_stages

WHOLE_MODEL = "model"


class _ByName(torch.nn.Module):
    """Gives a graph's positional inputs to `forward` as the sample's entries."""

    def __init__(self, model: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.whole_model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return call_forward(self.whole_model, dict(zip(self.names, inputs, strict=True)))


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


def whole_model_stage(
    model: torch.nn.Module, inputs: Sequence[str], outputs: Sequence[str], **fields: Any
) -> GraphStage:
    return GraphStage(WHOLE_MODEL, _ByName(model, inputs), inputs, outputs, **fields)


def infer_stage(model: torch.nn.Module, samples: Iterable[Mapping[str, torch.Tensor]]) -> GraphStage:
    """The whole model as one graph. Axes on which the samples differ are dynamic."""
    first = next(others := iter(samples))
    inputs = list(forward_arguments(model, first))
    shapes = [{name: sample[name].shape for name in inputs} for sample in itertools.chain([first], others)]
    with torch.no_grad():
        returned = call_forward(model, {name: tensor.clone() for name, tensor in first.items()})
    if isinstance(returned, Mapping):
        outputs = list(returned)
    elif isinstance(returned, tuple | list):
        outputs = list(getattr(returned, "_fields", None) or (f"output_{i}" for i in range(len(returned))))
    else:
        outputs = ["output"]
    # Axes whose sizes agree in every sample are taken to be the same axis.
    names: dict[tuple[int, ...], str] = {}
    axes: dict[str, dict[int, str]] = {}
    for name in inputs:
        for axis, sizes in enumerate(zip(*(frame[name] for frame in shapes), strict=False)):
            if len(set(sizes)) > 1:
                axes.setdefault(name, {})[axis] = names.setdefault(sizes, f"{name}_{axis}")
    return whole_model_stage(model, inputs, outputs, onnx_dynamic_axes=axes)


def with_options(stages: Sequence[Stage], options: Mapping[str, StageOptions]) -> tuple[Stage, ...]:
    """Options for an unknown stage are ignored here; planning reports them, with the file's name."""

    def overridden(stage: GraphStage, given: StageOptions) -> GraphStage:
        axes = {**stage.onnx_dynamic_axes, **given.dynamic_axes}
        renamed = {
            old: axes[tensor].get(axis)
            for tensor, named in stage.onnx_dynamic_axes.items()
            for axis, old in named.items()
        }
        try:
            return dataclasses.replace(
                stage,
                onnx_dynamic_axes=axes,
                capacities={new: limit for old, limit in stage.capacities.items() if (new := renamed[old])},
                **given.model_dump(include={"half_borders", "channels_last"}, exclude_none=True),
            )
        except DeclarationError as error:
            raise ConfigError(f"stages.{stage.name}: {error}") from None

    return tuple(
        overridden(stage, options[stage.name]) if isinstance(stage, GraphStage) and stage.name in options else stage
        for stage in stages
    )


def rebuild_stages(
    model: torch.nn.Module, options: Mapping[str, StageOptions], borders: tuple[Sequence[str], Sequence[str]]
) -> tuple[Stage, ...]:
    """The stages in a later job. `borders` are the input and output names that planning found."""
    return with_options(declared_stages(model) or [whole_model_stage(model, *borders)], options)
