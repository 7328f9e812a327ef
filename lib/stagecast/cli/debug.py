"""`stagecast debug`: where a variant's graphs first leave the reference, and what would keep that in fp32."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import safetensors.numpy
import safetensors.torch
import torch

from stagecast.cli.debug_advice import advice_for_node, tried_advice
from stagecast.cli.workflow import bring_up_to_date, current_plan
from stagecast.errors import ConfigError, choices
from stagecast.graph.files import save_model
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
from stagecast.verify.localize import Departure, exposed, first_departure
from stagecast.verify.locate_export import locate_in_export
from stagecast.verify.probe_runner import ProbeRunner
from stagecast.workflow.currency import Currency
from stagecast.workflow.paths import Work, graph_record
from stagecast.workflow.planned import PlannedModel, listed_frames
from stagecast.workflow.rebuilding import planned_stages, recorded_inputs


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
        yield tried_advice(configured, stage, planned, record, shipped) or advice_for_node(model, stage, first, record)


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
