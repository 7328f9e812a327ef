"""One GraphStage as an fp32 ONNX graph. It works on a copy, so the model stays the reference."""

import ast
import copy
import logging
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch

from stagecast.config.schema import Onnx
from stagecast.errors import ExportError, StagecastError
from stagecast.export.attention import fuse_export_attention
from stagecast.passes.graph import export_graph, import_graph
from stagecast.passes.rewrites import FOLDING, SPEED, apply_rewrites
from stagecast.stages import GraphStage

Tensors = Mapping[str, torch.Tensor]


class _Positional(torch.nn.Module):
    """The stage's module with a flat signature: tensors in, a tuple of tensors out."""

    def __init__(self, stage: GraphStage) -> None:
        super().__init__()
        self.stage_module = copy.deepcopy(stage.module).cpu()
        self.name_outputs = stage.name_outputs

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.name_outputs(self.stage_module(*inputs)).values())


def export_stage(stage: GraphStage, example: Tensors, options: Onnx) -> tuple[onnx.ModelProto, Counter[str]]:
    """The graph, and how often each rewrite fired."""
    module = _Positional(stage).eval()
    attention_layers = fuse_export_attention(module) if options.fuse_export_attention else 0
    model = _trace(stage, module, example, options)
    _check_axes_stayed_dynamic(stage, model)
    _name_output_axes(stage, model)
    _name_nodes_after_modules(model)
    graph = import_graph(model)
    fired = Counter({fuse_export_attention.__name__: attention_layers}) + apply_rewrites(graph, FOLDING)
    for transform in stage.onnx_transforms:
        name = getattr(transform, "__name__", type(transform).__name__)
        transformed = transform(export_graph(graph))
        if not isinstance(transformed, onnx.ModelProto):
            raise ExportError(
                f"stage '{stage.name}': the onnx_transforms entry {name} returned a "
                f"{type(transformed).__name__}. It must return the onnx.ModelProto."
            )
        graph = import_graph(transformed)
        fired[name] += 1
    if options.rewrites:
        fired += apply_rewrites(graph, SPEED)
    # The graph's name and notes would carry the exporter's paths into the file.
    graph.name, graph.doc_string = stage.name, ""
    return export_graph(graph), fired


def _trace(stage: GraphStage, module: torch.nn.Module, example: Tensors, options: Onnx) -> onnx.ModelProto:
    axes = {name: dict(named) for name, named in stage.onnx_dynamic_axes.items()}
    inputs = tuple(_away_from_one(example[name], axes.get(name, {})) for name in stage.inputs)
    arguments: dict[str, Any] = {"dynamic_axes": axes}
    if options.dynamo:
        shapes = tuple(axes.get(name) or None for name in stage.inputs)
        arguments = {"dynamic_shapes": (shapes,) if any(shapes) else None}
    for chatty in ("torch.onnx", "onnxscript"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder) / "traced.onnx"
        try:
            torch.onnx.export(
                module,
                inputs,
                str(path),  # the tracing exporter writes large weights only beside a path given as text
                input_names=list(stage.inputs),
                output_names=list(stage.outputs),
                opset_version=options.opset_version,
                dynamo=options.dynamo,
                verbose=False,
                **arguments,
            )
        except Exception as error:
            raise _explained(stage, error) from error
        return onnx.load(path)


def _away_from_one(tensor: torch.Tensor, axes: Mapping[int, str]) -> torch.Tensor:
    """The exporter takes a size of 1 for a constant."""
    for axis in axes:
        if tensor.shape[axis] == 1:
            tensor = torch.cat([tensor, tensor], dim=axis)
    return tensor


def _explained(stage: GraphStage, error: BaseException) -> BaseException:
    while error.__cause__ and not isinstance(error, StagecastError):
        error = error.__cause__
    if isinstance(error, StagecastError):
        return error
    cause = "\n  ".join(str(error).strip().splitlines()[:8])
    return ExportError(
        f"stage '{stage.name}' does not export: {type(error).__name__}: {cause}\n"
        "Code that branches on a tensor's values, or takes int() of a dynamic size, belongs in a TorchStage."
    )


def _check_axes_stayed_dynamic(stage: GraphStage, model: onnx.ModelProto) -> None:
    for value in model.graph.input:
        for axis, name in stage.onnx_dynamic_axes.get(value.name, {}).items():
            if size := value.type.tensor_type.shape.dim[axis].dim_value:
                raise ExportError(
                    f"stage '{stage.name}': axis {axis} ('{name}') of {value.name} is declared dynamic, but "
                    f"the module fixes it at {size}. Look for int() or len() of a size, and use x.shape[i]."
                )


def _name_output_axes(stage: GraphStage, model: onnx.ModelProto) -> None:
    for value in model.graph.output:
        for axis, name in stage.onnx_dynamic_axes.get(value.name, {}).items():
            for dim in value.type.tensor_type.shape.dim[axis : axis + 1]:
                if not dim.HasField("dim_value"):
                    dim.dim_param = name


def _name_nodes_after_modules(model: onnx.ModelProto) -> None:
    """Name each node `<module path>/<operator>`, which is what reports and `keep_fp32` show."""
    counts: Counter[str] = Counter()
    for node in model.graph.node:
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        if "pkg.torch.onnx.name_scopes" in metadata:
            scope = ["", *ast.literal_eval(metadata["pkg.torch.onnx.name_scopes"])][-2]
        else:  # the tracing exporter writes the scopes into the name
            parts = node.name.split("/")[1:-1]  # it repeats a container's name: /blocks/blocks.0/conv
            scope = ".".join(a for a, b in zip(parts, [*parts[1:], ""], strict=False) if not b.startswith(f"{a}."))
        # The exporter names a convolution after the BatchNorm that it folded in; the weight knows better.
        if node.op_type.startswith("Conv") and node.input[1].endswith(".weight"):
            scope = node.input[1].removesuffix(".weight")
        module = re.sub(r"^stage_module(\.whole_model)?\.?", "", scope) if scope.startswith("stage_module") else ""
        name = f"{module}/{node.op_type}" if module else node.op_type
        counts[name] += 1
        node.name = name if counts[name] == 1 else f"{name}_{counts[name]}"
