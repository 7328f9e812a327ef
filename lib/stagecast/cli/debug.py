"""`stagecast debug`: where a variant's graphs first leave the reference, and what would keep that in fp32."""

import json
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import onnx
import safetensors.numpy
import safetensors.torch
import torch

from stagecast.cli.workflow import bring_up_to_date, current_plan
from stagecast.errors import ConfigError, choices
from stagecast.graph.files import save_model
from stagecast.graph.passes.names import modules_of
from stagecast.graph.passes.rewrites import FOR_HALF_PRECISION
from stagecast.graph.precision.convert import convert_precision
from stagecast.graph.precision.probe import HALF_TYPES
from stagecast.graph.tf32 import safe_from_tf32
from stagecast.model.config import ModelConfig
from stagecast.model.project import config_file
from stagecast.model.stages import GraphStage, graph_stages
from stagecast.runtime.backends.runner import GraphRunner
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.backends.tensorrt_builder import build_engine
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.records import GraphPlan, GraphRecord
from stagecast.verify.export_checks import ExportVerifier
from stagecast.verify.gates import SUGGESTED_MARGIN
from stagecast.verify.limits import RELATIVE_ERROR
from stagecast.verify.localize import Departure, exposed, first_departure
from stagecast.verify.locate_export import locate_in_export
from stagecast.verify.probe_runner import ProbeRunner
from stagecast.verify.sensitivity import ProbedError, fewest_to_keep, layer_groups
from stagecast.workflow.currency import Currency
from stagecast.workflow.paths import Work, graph_record
from stagecast.workflow.planned import PlannedModel, listed_frames
from stagecast.workflow.rebuilding import planned_stages, recorded_inputs
from stagecast.workflow.step import ConfiguredModel


def debug(model: str, precision: str, backend: str) -> Iterator[str]:
    plan, configured = current_plan(model)
    config, work, target = configured.config, Work(model), configured.target
    if precision not in config.precisions:
        raise ConfigError(
            f"{config_file(model)} has no precision '{precision}'. {choices(precision, config.precisions)}"
        )
    variant, graphs, currency = work.variant(precision), plan.graphs, Currency(configured)
    if any(currency.causes("precision", {"model": model, "precision": precision, "stage": each}) for each in graphs):
        bring_up_to_date(model, *map(variant.onnx, graphs))
    _, stages = planned_stages(model, PlannedModel.read(work.whole_model), graphs)
    modules = {graph.name: graph for graph in graph_stages(stages)}

    for stage, planned in graphs.items():
        if fault := _fault_in_export(modules[stage], work, planned, config):
            yield fault
            continue
        record, shipped = GraphRecord.read(graph_record(variant.onnx(stage))), onnx.load(variant.onnx(stage))
        if any(node.domain for node in shipped.graph.node):
            yield f"{stage}: skipped, since it has custom operators"
            continue

        def in_tensorrt(label: str, path: Path, signature: Signature, stage: str = stage) -> GraphRunner:
            profile = graphs[stage].profile(config.stage(stage).input_shapes)
            with safe_from_tf32(path, GraphRecord.read(graph_record(variant.onnx(stage))), target) as source:
                path.with_suffix(".engine").write_bytes(build_engine(source, signature, profile, target))
            return TensorRTRunner(label, path.with_suffix(".engine"), signature, profile, target, replay=False)

        reference = _instrumented(onnx.load(work.exported(stage)), [], ProbeRunner)
        channels_last = [name for name in planned.channels_last if name in planned.inputs]
        test = _instrumented(shipped, channels_last, in_tensorrt if backend == "tensorrt" else ProbeRunner)
        for frame in listed_frames(work.frames("verify", stage)):
            inputs = safetensors.torch.load_file(frame)
            expected, actual = (
                {name: t.float().cpu().numpy() for name, t in run(inputs).items()} for run in (reference, test)
            )
            first, largest = first_departure(shipped, expected, actual, record.precision)
            if first:
                yield f"{stage}: {test.executed_by} first leaves the reference at {_describe(first)}"
                break
        else:
            yield f"{stage}: the export equals PyTorch, and no node leaves it on {test.executed_by}"
            if not (largest and largest.error) or record.precision == "fp32":
                continue
            first = largest
            yield f"  The most rounding is added by {_describe(largest)}"
        yield _tried_advice(configured, stage, planned, record, shipped) or _advice(model, stage, first, record)


def _fault_in_export(stage: GraphStage, work: Work, planned: GraphPlan, config: ModelConfig) -> str | None:
    export = work.exported(stage.name)
    profile = planned.profile(config.stage(stage.name).input_shapes)
    verifier = ExportVerifier(stage, export, GraphRecord.read(graph_record(export)).signature, profile)
    measured = verifier.measure(recorded_inputs(work.frames("verify", stage.name)))
    if error := next((check.error for check in measured.checks if check.error), None):
        return f"{stage.name}: the export does not run: {error}"
    if not (frames := verifier.failing_frames):
        return None
    frame = next((each for each in frames if not verifier.holds_on(each)), frames[0])
    return f"{stage.name}: on {frame.name}, the export leaves PyTorch {locate_in_export(stage, frame, config.onnx)}."


def _instrumented(
    model: onnx.ModelProto, channels_last: list[str], open_runner: Callable[..., GraphRunner]
) -> GraphRunner:
    copy = exposed(model)
    signature = Signature.of(copy, channels_last)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        save_model(copy, path := Path(folder) / "exposed.onnx")
        return open_runner("debug", path, signature)


def _describe(departure: Departure) -> str:
    size = "values that are not finite" if departure.error == float("inf") else f"an error of {departure.error:.2%}"
    return (
        f"node '{departure.node}' ({departure.operator}), in module '{departure.module or 'the stage itself'}': "
        f"{size}, after {departure.error_before:.2%} in its inputs"
    )


def _tried_advice(
    model: ConfiguredModel, stage: str, planned: GraphPlan, record: GraphRecord, shipped: onnx.ModelProto
) -> str | None:
    """For a half-precision graph whose outputs are further off than predictions may be."""
    if record.precision not in HALF_TYPES:
        return None
    work, configured = Work(model.name), model.config.stage(stage).keep_fp32
    export = onnx.load(work.exported(stage))
    rewrites = FOR_HALF_PRECISION if model.config.onnx.rewrites else ()
    error_of = ProbedError(export, planned, recorded_inputs(work.frames("verify", stage)))

    @cache
    def error_with(*groups: str) -> float:
        frames = map(safetensors.numpy.load_file, listed_frames(work.frames("calibrate", stage)))
        kept = [*configured, *groups]
        return error_of(convert_precision(export, record.precision, frames, kept, rewrites=rewrites).model)

    gate = model.config.verification.agreement_for(record.precision).get(RELATIVE_ERROR.name, RELATIVE_ERROR.limit)
    if error_with() <= gate:
        return None
    groups = layer_groups(shipped, _nodes_in_fp32(record))
    found = fewest_to_keep(groups, lambda kept: error_with(*kept), gate / SUGGESTED_MARGIN)
    if found is None:
        return f"  No choice of modules in fp32 mends that. Set stages.{stage}.precision to fp32."
    kept, error = found
    return (
        f"  With these modules in fp32, the outputs' relative error falls from {error_with():.2g} to {error:.2g}. "
        f"Put this in {config_file(model.name)}:\n\n"
        f"stages:\n  {stage}: {{keep_fp32: {json.dumps([*configured, *kept])}}}\n"
    )


def _nodes_in_fp32(record: GraphRecord) -> set[str]:
    return {name for names in record.islands.values() for name in names}


def _advice(model: str, stage: str, departure: Departure, record: GraphRecord) -> str:
    if record.precision == "fp32" or departure.node in _nodes_in_fp32(record):
        return "  That node is in fp32 already."
    pattern = json.dumps(departure.module or departure.node)
    quantized = (layer.name for layer in record.layers if not layer.reason)
    if layer := next((name for name in quantized if departure.node.startswith(name)), None):
        setting = f"stages:\n  {stage}: {{unquantized: [{json.dumps(modules_of(layer)[0] or layer)}]}}\n"
        return f"  To keep it in fp16, put this in {config_file(model)}:\n\n{setting}"
    return (
        f"  To keep it in fp32, put this in {config_file(model)}:\n\nstages:\n  {stage}: {{keep_fp32: [{pattern}]}}\n"
    )
