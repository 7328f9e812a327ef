"""The precision pass: it gives a graph's tensors the type fp16 or bf16, except in islands of nodes that need fp32."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.errors import ExportError
from stagecast.graph.passes.graph import export_graph, has_subgraph, import_graph
from stagecast.graph.passes.names import name_every_node
from stagecast.graph.passes.remove_redundant import remove_redundant
from stagecast.graph.passes.rewrites import AFTER_RETYPING, FOR_BF16, FOR_HALF_PRECISION, apply_rewrites
from stagecast.graph.passes.shrink_attended_values import largest_sums, shrink_attended_values
from stagecast.graph.precision.islands import HEADROOM, Islands
from stagecast.graph.precision.output_channels import OutputChannels
from stagecast.graph.precision.probe import HALF_TYPES, RangeProbe
from stagecast.graph.precision.retype import retype

BF16_OPSET = 22  # the first in which Conv and pooling take bf16


@dataclass(frozen=True)
class Converted:
    model: onnx.ModelProto
    islands: dict[str, list[str]] = field(default_factory=dict)  # reason to node names
    notes: list[str] = field(default_factory=list)
    rewrites: dict[str, int] = field(default_factory=dict)  # how often each fired


def convert_precision(
    model: onnx.ModelProto,
    precision: str,
    frames: Iterable[Mapping[str, np.ndarray]],
    keep_fp32: Sequence[str] = (),
    half_borders: Collection[str] = (),
    half_operators: Collection[str] = (),
    rewrite: bool = False,
) -> Converted:
    """Convert an fp32 graph, with ranges measured on `frames`, which hold its inputs.

    `half_operators` are the custom operators whose float inputs and outputs may all be fp16. Plugins seldom take
    bf16, so there they stay in fp32. With `rewrite`, the rewrites for half precision are made too.
    """
    if precision == "fp32":
        return Converted(model)
    if precision == "bf16":
        model = with_opset(model, BF16_OPSET)
    graph = import_graph(model)
    check_convertible(graph)
    name_every_node(graph)
    rewrites = FOR_BF16 if precision == "bf16" else FOR_HALF_PRECISION
    if fired := apply_rewrites(graph, rewrites if rewrite else ()):
        model = export_graph(graph)

    notes = []
    peaks: dict[str, float] = defaultdict(float)
    half = HALF_TYPES[precision]
    smallest_normal = float(ml_dtypes.finfo(onnx.helper.tensor_dtype_to_np_dtype(half)).smallest_normal)
    fp32_outputs = [tensor for tensor in graph.outputs if tensor.name not in half_borders]
    channels = OutputChannels(graph, fp32_outputs, smallest_normal)
    if custom := sorted({node.op for node in graph.nodes if node.domain}):
        notes.append(f"ranges were not measured, since the probe cannot run {', '.join(custom)}")
    else:
        # No name holds the probe, so that its copy of the weights is freed when the loop ends.
        for reading in map(RangeProbe(model, also=channels.tensors).run, frames):
            channels.observe(reading.outputs)
            for name, peak in reading.peaks.items():
                peaks[name] = max(peaks[name], peak if np.isfinite(peak) else 0)

    for_outputs = channels.protect(peaks)
    plugins = half_operators if precision == "fp16" else ()
    reasons = Islands(graph.toposort(), half, peaks).find(keep_fp32, plugins, for_outputs)
    sums = largest_sums(graph, {name: peak * HEADROOM for name, peak in peaks.items()}) if rewrite else {}
    retype(graph, half, reasons, half_borders)
    fired += Counter(shrink_attended_values=shrink_attended_values(graph, sums))
    fired += apply_rewrites(graph, AFTER_RETYPING if rewrite else ())
    remove_redundant(graph.toposort())
    islands = defaultdict(list)
    for name, reason in reasons.items():
        islands[reason].append(name)
    return Converted(export_graph(graph), dict(islands), notes, fired)


def check_convertible(graph: gs.Graph) -> None:
    for node in graph.nodes:
        untyped = [tensor.name for tensor in node.outputs if tensor.outputs and tensor.dtype is None]
        if has_subgraph(node) or untyped:
            problem = f"gives '{untyped[0]}' no type" if untyped else "holds a subgraph"
            raise ExportError(
                f"node '{node.name}' ({node.op}) {problem}, so the precision pass cannot convert it. "
                "Move it to a TorchStage, or set this stage's precision to fp32."
            )


def with_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if any(entry.domain == "" and entry.version >= opset for entry in model.opset_import):
        return model
    from onnxscript import ir, version_converter  # slow to import, and seldom needed

    converted = ir.from_proto(model)
    version_converter.convert_version(converted, opset)
    return ir.to_proto(converted)
