"""The planted faults that apply to any transformer, and a quick way to try many on one deployed graph."""

import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, replace_reads
from stagecast.model.config import Verification
from stagecast.model.stages import graph_stages
from stagecast.runtime.paths import VariantPaths
from stagecast.runtime.records import Manifest, Plan
from stagecast.runtime.runners import RunnerFactory
from stagecast.verify.gates import Gates
from stagecast.verify.graph_outputs import GraphOutputs
from stagecast.verify.stage_checks import StageVerifier
from stagecast.verify.task import Matched
from stagecast.verify.verdict import judge_check
from stagecast.workflow.paths import Work
from stagecast.workflow.planned import PlannedModel
from stagecast.workflow.rebuilding import planned_stages, recorded_inputs
from tests.verify.mutations import change_input, change_output, plant

PTV3 = "ptv3_demo"
UNITS = {"times 1e-4": (1e-4, 0), "times 1e4": (1e4, 0), "plus 4,000": (1, 4000)}


def _middle(graph, ops, condition=lambda node: True):
    nodes = [node for node in graph.nodes if node.op in ops.split() and condition(node)]
    return nodes[len(nodes) // 2]


def _constant(node):
    return next((each for each in node.inputs if isinstance(each, gs.Constant)), None)


def _replace(node, constant, values):
    planted = gs.Constant("planted", np.ascontiguousarray(values, constant.values.dtype))
    node.inputs = [planted if each is constant else each for each in node.inputs]


def _has_square_weight(node):
    return _constant(node) and len(_constant(node).shape) == 2 and len(set(_constant(node).shape)) == 1


def drop_a_bias(graph):
    def adds_a_bias(node):
        has_bias = len(node.inputs) == 3 if node.op == "Gemm" else _constant(node)
        return has_bias and re.search(r"fc1|lin1|mlp", node.name)

    node = _middle(graph, "Add Gemm", adds_a_bias)
    bias = node.inputs[-1] if node.op == "Gemm" else _constant(node)
    _replace(node, bias, np.zeros_like(bias.values))


def transpose_a_weight(graph):
    node = _middle(graph, "MatMul Gemm", _has_square_weight)
    _replace(node, _constant(node), _constant(node).values.T)


def pass_a_momentum_as_epsilon(graph):
    _middle(graph, "LayerNormalization").attrs["epsilon"] = 0.1


def take_softmax_over_the_queries(graph):
    _middle(graph, "Softmax").attrs["axis"] = -2


def subtract_a_residual(graph):
    def feeds_a_norm(node):
        return not _constant(node) and any(each.op == "LayerNormalization" for each in node.outputs[0].outputs)

    _middle(graph, "Add", feeds_a_norm).op = "Sub"


def overflow(graph):
    """The same function in exact arithmetic."""
    tensor = _middle(graph, "LayerNormalization").outputs[0]
    replace_reads(tensor, restored := gs.Variable("restored"))
    large = add_node(graph, "Mul", "planted", [tensor, np.array(2.0**15, tensor.dtype)])
    add_node(graph, "Div", "planted", [large, np.array(2.0**15, tensor.dtype)], [restored])


def swap_two_channels(graph):
    output = graph.outputs[0]
    order = [1, 0, *range(2, output.shape[-1])]
    change_output(output.name, order=order, axis=len(output.shape) - 1)(graph)


def zero_a_channel(graph):
    output = graph.outputs[0]
    change_output(output.name, times=[0] + [1] * (output.shape[-1] - 1), axis=len(output.shape) - 1)(graph)


def scale_the_input(graph):
    change_input("pixel_values", "Mul", np.float32(0.5))(graph)


def swap_red_and_blue(graph):
    change_input("pixel_values", "Gather", [2, 1, 0], axis=1)(graph)


def pad_on_one_side(graph):
    _middle(graph, "Conv", lambda node: node.attrs["pads"] == [1] * 4).attrs["pads"] = [0, 0, 2, 2]


def leak_a_relu(graph):
    node = _middle(graph, "Relu")
    node.op, node.attrs = "LeakyRelu", {"alpha": 0.01}


def bake_in_a_size(graph):
    for name in ("input_ids", "attention_mask"):
        change_input(name, "Slice", [0], [16], [1])(graph)


_OF_ALL = [
    drop_a_bias,
    transpose_a_weight,
    pass_a_momentum_as_epsilon,
    take_softmax_over_the_queries,
    subtract_a_residual,
    overflow,
    swap_two_channels,
    zero_a_channel,
]
FAULTS = {
    # Its features are so large that this epsilon moves them no more than rounding does.
    PTV3: [fault for fault in _OF_ALL if fault is not pass_a_momentum_as_epsilon],
    "dinov2": [*_OF_ALL, scale_the_input, swap_red_and_blue],
    "distilbert": [*_OF_ALL, bake_in_a_size],
    "detr": [*_OF_ALL, scale_the_input, swap_red_and_blue, pad_on_one_side, leak_a_relu],
}


@contextmanager
def stage_judge(model, stage):
    """Gives `holds(change)`: whether a deployed fp16 graph passes its stage's checks with that change made to it.

    It spares the engine's build and the pipeline's checks, and runs the reference once for all changes.
    """
    work, (manifest_file,) = Work(model), Path("results", model, "fp16").glob("*/manifest.json")
    plan, manifest = Plan.read(work.plan), Manifest.read(manifest_file)
    _, stages = planned_stages(model, PlannedModel.read(work.whole_model), plan.graphs)
    (module,) = (each for each in graph_stages(stages) if each.name == stage)
    gates = Gates.of(plan, Verification(), "fp16")
    with tempfile.TemporaryDirectory() as folder:
        paths = VariantPaths(Path(folder), manifest.target.name)
        factory = RunnerFactory(model, paths, manifest.target)
        verifier = StageVerifier(module, manifest.graphs[stage], factory, recorded_inputs(work.frames("verify", stage)))

        def holds(change=None):
            shutil.copy(work.variant("fp16").onnx(stage), paths.onnx(stage))
            if change:
                plant(paths.onnx(stage), change)
            checks = verifier.measure(None).checks
            assert not any("cannot load" in (check.error or "") for check in checks), "the planted graph is invalid"
            return all(judge_check(check, gates).status != "failed" for check in checks)

        yield holds


def compared_in(scale, offset):
    """A graph's float outputs reach the comparison in other units, on both sides."""
    match = GraphOutputs.match

    def rescaled(outputs):
        return {name: x.float() * scale + offset if x.is_floating_point() else x for name, x in outputs.items()}

    def match_rescaled(self, *arguments):
        matched = match(self, *arguments)
        return Matched(rescaled(matched.reference), rescaled(matched.test), faults=matched.faults)

    return mock.patch.object(GraphOutputs, "match", match_rescaled)
