"""Quantization-aware training for INT8: calibrate, freeze the ranges, and fine-tune with the rounding in place."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from stagecast.errors import ConfigError
from stagecast.graph.export.exporter import export_stage
from stagecast.graph.passes.names import modules_of
from stagecast.graph.quantization.formats import FORMATS, INT8_LEVELS
from stagecast.graph.quantization.quantizer import Quantizer
from stagecast.model.building import batchnorm_layers, build_model, load_checkpoint
from stagecast.model.chain import Chain
from stagecast.model.checkpoints import TrainedRanges
from stagecast.model.config import WHOLE_MODEL_PATH, ModelConfig
from stagecast.model.declaration import declared_stages, with_options
from stagecast.model.finding import Finder
from stagecast.model.fit import train
from stagecast.model.samples import copied, model_inputs, open_source
from stagecast.model.split import Part, split_frames
from stagecast.model.stages import GraphStage, graph_stages
from stagecast.model.survey import Survey
from stagecast.runtime.recorder import Recorder

INT8 = FORMATS["int8"]


def fit_quantized(
    config: ModelConfig, project: Path, device: str, log: Callable[[str], None]
) -> tuple[nn.Module, TrainedRanges]:
    """Starts from config's checkpoint. The weights that it returns lie on the INT8 grid."""
    if not config.checkpoint.path:
        raise ConfigError("checkpoint: QAT fine-tunes trained weights. Run `stagecast fit` first, and name its file.")
    model = build_model(config.model, project)
    load_checkpoint(model, config.checkpoint, project)
    split = split_frames(config.data, project, config.quantization.frames)
    calibration = Part(split.calibrate.source, split.calibrate.indices + split.quantize.indices)
    # The rest of the model's own data will judge the result, so it is not trained on.
    frames = open_source(config.fit.data, project) if config.fit.data else list(calibration)
    ranges: TrainedRanges = {}
    with ExitStack() as quantizers:
        for stage, path, layer, peak in list(_calibrated_layers(model, config, calibration)):
            ranges.setdefault(stage, {})[path] = peak
            if not parametrize.is_parametrized(layer):
                quantizers.enter_context(layer.register_forward_pre_hook(partial(_round_input, peak)))
                parametrize.register_parametrization(layer, "weight", _RoundedWeight(layer))
                quantizers.callback(parametrize.remove_parametrizations, layer, "weight")
        if not ranges:
            raise ConfigError("no layer can be trained quantized. `stagecast placement` says why for each.")
        log(f"training with {sum(map(len, ranges.values()))} layers in INT8, on {len(frames):,} frames")
        model.to(device).train()
        # The deployed graph folds these statistics in, and the frozen ranges were measured with them.
        for norm in batchnorm_layers(model):
            norm.eval()
        schedule = {"steps": config.fit.qat_steps, "learning_rate": config.fit.qat_learning_rate}
        train(model, frames, config.fit.model_copy(update=schedule), device, log)
    return model.eval(), ranges


def _calibrated_layers(
    model: nn.Module, config: ModelConfig, frames: Part
) -> Iterator[tuple[str, str, nn.Module, float]]:
    """Stage, module path, module and input range, by the very placement and calibration that deploying uses."""
    stages = with_options(declared_stages(model) or _as_one_graph(model, frames), config.stages)
    recorder = Recorder(model, stages)
    own = set(model.modules())

    def recorded(graph: GraphStage) -> Iterator[dict[str, torch.Tensor]]:
        return (recorder.record(model_inputs(sample))[graph.name][0] for sample in frames)

    def as_arrays(graph: GraphStage) -> Iterator[dict[str, np.ndarray]]:
        return ({name: tensor.numpy() for name, tensor in inputs.items()} for inputs in recorded(graph))

    for graph in graph_stages(stages):
        if config.stage_precision(graph.name, "int8") != "int8":
            continue
        exported, _ = export_stage(graph, next(recorded(graph)), config.onnx)
        patterns = config.stage(graph.name).model_dump(include={"keep_fp32", "unquantized"})
        options = config.quantization.model_copy(update={"smoothquant": None})
        quantizer = Quantizer(exported, partial(as_arrays, graph), options, patterns)
        root = graph.module.whole_model if isinstance(graph.module, Chain) else graph.module
        modules = dict(root.named_modules())
        for name in quantizer.candidates:
            # Only the model's own modules are trained, not copies that a stage made, and only through `weight`.
            layers = {path: modules[path] for path in modules_of(name) if modules.get(path) in own}
            if len(layers) == len(modules_of(name)) and all(map(_holds_a_matrix, layers.values())):
                for path, layer in layers.items():
                    yield graph.name, path, layer, quantizer.input_range(name)


def _as_one_graph(model: nn.Module, frames: Part) -> list[GraphStage]:
    survey = Survey(model, root_only=True)
    for sample in frames:
        survey.run(copied(model_inputs(sample)))
    return Finder(model, survey.roots, by_hand=[WHOLE_MODEL_PATH]).stages()


def _holds_a_matrix(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.ndim >= 2


def _round_input(peak: float, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    scale = float(INT8.scale(peak))
    return torch.fake_quantize_per_tensor_affine(inputs[0], scale, 0, -INT8_LEVELS - 1, INT8_LEVELS), *inputs[1:]


class _RoundedWeight(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._has_one_scale = getattr(layer, "transposed", False)  # as a deployed ConvTranspose has

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        rows = weight.reshape(1 if self._has_one_scale else len(weight), -1)
        scales = (rows.detach().abs().amax(dim=1) / INT8_LEVELS).clamp(min=1e-30)
        zeros = torch.zeros_like(scales, dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(rows, scales, zeros, 0, -INT8_LEVELS, INT8_LEVELS).view_as(weight)
