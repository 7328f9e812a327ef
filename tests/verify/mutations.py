"""Faults that deployments really have, planted in the demos' shipped graphs and in the glue that runs them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, export_graph, import_graph, replace_reads, replace_write
from stagecast.models.centerpoint import layouts
from stagecast.runtime.backends.onnx_runtime import OnnxRunner
from stagecast.verify.measurements import PIPELINE

CENTERPOINT, BEVFUSION = "centerpoint_demo", "bevfusion_demo"
DENSE = "backbone_neck_head"


def plant(path, change):
    graph = import_graph(onnx.load(path))
    change(graph)
    onnx.save(export_graph(graph), path)


def _after_output(graph, name, make):
    output = graph.tensors()[name]
    replace_write(output, inner := gs.Variable(f"{name}/sound", output.dtype, output.shape))
    replace_reads(output, inner)
    add_node(graph, "Identity", f"{name}/planted", [make(inner)], [output])


def change_output(name, add=0, times=1, order=None, axis=1):
    """`add`, `times` and `order` are per channel."""

    def change(graph):
        def make(tensor):
            shape = [-1] + [1] * (len(tensor.shape) - axis - 1)
            factor, offset = (np.array(each, tensor.dtype).reshape(shape) for each in (times, add))
            tensor = add_node(graph, "Gather", "reorder", [tensor, order], axis=axis) if order else tensor
            return add_node(graph, "Add", "offset", [add_node(graph, "Mul", "factor", [tensor, factor]), offset])

        _after_output(graph, name, make)

    return change


def change_input(name, op, *operands, **attributes):
    def change(graph):
        tensor = graph.tensors()[name]
        replace_reads(tensor, changed := gs.Variable(f"{name}/planted"))
        add_node(graph, op, "planted", [tensor, *operands], [changed], **attributes)

    return change


def node_of(graph, part, op):
    return next(node for node in graph.nodes if part in node.name and node.op == op)


def change_constant(part, op, slot, function):
    def change(graph):
        node = node_of(graph, part, op)
        values = node.inputs[slot].values
        node.inputs[slot] = gs.Constant("planted", np.ascontiguousarray(function(values), values.dtype))

    return change


def change_node(part, op, new_op=None, **attributes):
    def change(graph):
        node = node_of(graph, part, op)
        node.op, node.attrs = new_op or op, attributes if new_op else {**node.attrs, **attributes}

    return change


def swap_outputs(first, second):
    def change(graph):
        tensors = graph.tensors()
        tensors[first].name, tensors[second].name = second, first

    return change


def wrong_epsilon(graph):
    """What folding the first BatchNorm with 0.1, a momentum passed as epsilon, does to its convolution."""
    import safetensors.numpy

    weights = safetensors.numpy.load_file(Path("results", CENTERPOINT, "work/weights.safetensors"))
    variance, beta = (weights[f"pts_backbone.blocks.0.0.norm.{name}"] for name in ("running_var", "bias"))
    ratio = np.sqrt((variance + 1e-3) / (variance + 0.1))
    node = node_of(graph, "blocks.0.0", "Conv")
    weight, bias = (tensor.values for tensor in node.inputs[1:])
    node.inputs[1].values = (weight * ratio[:, None, None, None]).astype(weight.dtype)
    node.inputs[2].values = ((bias - beta) * ratio + beta).astype(bias.dtype)


def overflow(graph):
    """The same function in exact arithmetic, with one activation beyond fp16."""
    for part, factor in (("blocks.1.1", 2.0**15), ("blocks.1.2", 2.0**-15)):
        node = node_of(graph, part, "Conv")
        for tensor in node.inputs[1 : 3 if factor > 1 else 2]:
            tensor.values = (tensor.values.astype(np.float32) * factor).astype(tensor.values.dtype)


def stale_outputs():
    """A runner that hands back the frame before."""
    execute, previous = OnnxRunner.execute, {}

    def late(self, inputs):
        outputs = execute(self, inputs)
        if DENSE in self.label:
            outputs, previous[self] = previous.get(self, outputs), outputs
        return outputs

    return mock.patch.object(OnnxRunner, "execute", late)


def stale_canvas():
    """Glue that does not clear the canvas between frames."""
    paint, kept = layouts.paint_canvas, []

    def over(*arguments):
        canvas = paint(*arguments)
        kept[:] = [canvas.where(canvas != 0, kept[0].to(canvas)) if kept else canvas]
        return kept[0]

    return mock.patch.object(layouts, "paint_canvas", over)


@dataclass(frozen=True)
class Mutation:
    model: str
    stage: str
    change: Callable | None = None
    patch: Callable | None = None


def box_rows(**values):
    return [values.get(name, values["rest"]) for name in ("x", "y", "z", "l", "w", "h", "sin", "cos", "vx", "vy")]


MUTATIONS = {
    "x and y swapped": Mutation(CENTERPOINT, DENSE, change_input("spatial_features", "Transpose", perm=[0, 2, 1, 3])),
    "two outputs swapped": Mutation(CENTERPOINT, DENSE, swap_outputs("reg", "rot")),
    "a bias dropped": Mutation(CENTERPOINT, DENSE, change_constant("blocks.1.1", "Conv", 2, np.zeros_like)),
    "a wrong BatchNorm epsilon": Mutation(CENTERPOINT, DENSE, wrong_epsilon),
    "length and width swapped": Mutation(CENTERPOINT, DENSE, change_output("dim", order=[1, 0, 2])),
    "heading negated": Mutation(CENTERPOINT, DENSE, change_output("rot", times=[-1, 1])),
    "sine and cosine swapped": Mutation(CENTERPOINT, DENSE, change_output("rot", order=[1, 0])),
    "a half-cell offset": Mutation(CENTERPOINT, DENSE, change_output("reg", add=0.5)),
    "one class zeroed": Mutation(CENTERPOINT, DENSE, change_output("heatmap", times=[1, 1, 0])),
    "two classes swapped": Mutation(CENTERPOINT, DENSE, change_output("heatmap", order=[1, 0, 2])),
    "velocity per sweep, not per second": Mutation(CENTERPOINT, DENSE, change_output("vel", times=0.1)),
    "height at the box's bottom": Mutation(CENTERPOINT, DENSE, change_output("height", add=-0.8)),
    "an fp16 overflow": Mutation(CENTERPOINT, DENSE, overflow),
    "padding on one side only": Mutation(CENTERPOINT, DENSE, change_node("blocks.0.0", "Conv", pads=[0, 0, 1, 1])),
    "a kernel transposed": Mutation(
        CENTERPOINT, DENSE, change_constant("blocks.2.1", "Conv", 1, lambda w: w.swapaxes(2, 3))
    ),
    "a leaky ReLU for a ReLU": Mutation(
        CENTERPOINT, DENSE, change_node("shared_conv", "Relu", "LeakyRelu", alpha=0.01)
    ),
    "a stale output buffer": Mutation(CENTERPOINT, DENSE, patch=stale_outputs),
    "a stale canvas": Mutation(CENTERPOINT, PIPELINE, patch=stale_canvas),
    "a baked-in size": Mutation(CENTERPOINT, "pillar_encoder", change_input("pillar_starts", "Slice", [0], [8192])),
    "intensity scaled to 0..1": Mutation(
        CENTERPOINT, "pillar_encoder", change_input("point_features", "Mul", np.float32([1, 1, 1, 1 / 255, *[1] * 7]))
    ),
    "a mean for a maximum": Mutation(CENTERPOINT, "pillar_encoder", change_node("ReduceMax", "Max", "Mean")),
    "a neighbour table mirrored": Mutation(
        BEVFUSION, "sparse_encoder", change_input("sparse_encoder_table_2", "Gather", list(range(26, -1, -1)), axis=1)
    ),
    "a residual subtracted": Mutation(BEVFUSION, "sparse_encoder", change_node("encoder_layer2.0", "Add", "Sub")),
    "softmax over the queries": Mutation(BEVFUSION, DENSE, change_node("cross_attn", "Softmax", axis=2)),
    "a half-cell offset in proposals": Mutation(
        BEVFUSION, DENSE, change_output("bbox_pred", add=box_rows(x=0.5, y=0.5, rest=0), axis=0)
    ),
    "labels off by one": Mutation(BEVFUSION, DENSE, change_output("label_pred", add=1, axis=0)),
}


def deploy_demos(project, seed=1, models=(CENTERPOINT, BEVFUSION), frames=None):
    """The shipped configs in fp16, on the scenes of `seed`."""
    reports = []
    for model in models:
        project.use_shipped(model, precisions=["fp16"], tensorrt={"gpu": "portable"})
        data = {"target": "stagecast.lidar.simulator:SimulatedScenes", "args": {"frames": 220, "seed": seed}}
        project.edit(model, data=data | {"verification_frames": frames or 16})
        reports.append(project.deploy(model))
    return reports


def report_with(project, mutation):
    """The report on a deployed demo with the fault in it."""

    def tamper(path):
        if path.stem == mutation.stage:
            plant(path, mutation.change)

    if mutation.change:
        return project.deploy(mutation.model, tamper)
    # The store cannot know of a patch, so it must neither answer nor keep this result.
    project.forget(mutation.model, "verify_stage", "verify_pipeline")
    try:
        with mutation.patch():
            return project.deploy(mutation.model)
    finally:
        project.forget(mutation.model, "verify_stage", "verify_pipeline")
