"""The config that `stagecast debug` suggests, to keep the source of an error in a higher precision."""

import json
from functools import cache

import onnx
import safetensors.numpy
import safetensors.torch

from stagecast.graph.passes.names import modules_of
from stagecast.graph.passes.rewrites import FOR_HALF_PRECISION
from stagecast.graph.precision.convert import convert_precision
from stagecast.graph.precision.probe import HALF_TYPES
from stagecast.model.project import config_file
from stagecast.runtime.records import GraphPlan, GraphRecord
from stagecast.verify.gates import SUGGESTED_MARGIN
from stagecast.verify.limits import RELATIVE_ERROR
from stagecast.verify.localize import Departure
from stagecast.verify.sensitivity import ProbedError, fewest_to_keep, layer_groups
from stagecast.workflow.paths import Work
from stagecast.workflow.planned import listed_frames
from stagecast.workflow.rebuilding import recorded_inputs
from stagecast.workflow.step import ConfiguredModel


def tried_advice(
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


def advice_for_node(model: str, stage: str, departure: Departure, record: GraphRecord) -> str:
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
