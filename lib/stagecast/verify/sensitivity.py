"""Which modules of a graph must stay in fp32 for its outputs to be accurate. Each answer is measured, not estimated."""

import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx

from stagecast.graph.files import save_model
from stagecast.graph.passes.names import modules_of
from stagecast.graph.precision.layers import LAYER_OPS
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.records import GraphPlan
from stagecast.verify.comparison import Comparison, Frame, Reference
from stagecast.verify.graph_outputs import GraphOutputs
from stagecast.verify.measurements import Check, Role
from stagecast.verify.probe_runner import ProbeRunner

MOST_GROUPS = 12  # each costs a conversion of the graph and a run of the frames


class ProbedError:
    """The largest relative error among a converted graph's outputs, in the range probe and against the export."""

    def __init__(self, export: onnx.ModelProto, planned: GraphPlan, frames: Sequence[Frame]) -> None:
        self._reference = Reference(_probe(export))
        self._frames = frames
        self._task = GraphOutputs(planned, Signature.of(export, []))

    def __call__(self, converted: onnx.ModelProto) -> float:
        check = Check(subject="graph", role=Role.PROBE, ref="the export", test="range probe", precision="fp32")
        Comparison(check, self._reference, self._task).run(self._frames, _probe(converted))
        return max(math.inf if each.fault else each.relative_error for each in check.outputs.values())


def layer_groups(model: onnx.ModelProto, in_fp32: set[str]) -> list[str]:
    """Patterns for `keep_fp32` that divide the half-precision layers among them, as finely as `MOST_GROUPS` allows."""
    layers = [node.name for node in model.graph.node if node.op_type in LAYER_OPS and node.name not in in_fp32]
    paths = [_path_of(name) for name in layers]
    groups: list[str] = []
    for depth in range(1, max(map(len, paths), default=0) + 1):
        finer = list(dict.fromkeys(".".join(path[:depth]) for path in paths))
        if groups and len(finer) > MOST_GROUPS:
            break
        groups = finer
    return groups


def _path_of(node: str) -> list[str]:
    """The parts of its module's path; or the node's name, if it belongs to no module."""
    module = modules_of(node)[0]
    return module.split(".") if module else [node]


def fewest_to_keep(
    groups: Sequence[str], error_with: Callable[[Sequence[str]], float], limit: float
) -> tuple[list[str], float] | None:
    """The groups to keep in fp32 and the error that remains, or None if even all of them are not enough."""
    error_alone = {group: error_with([other for other in groups if other != group]) for group in groups}
    worst_first = sorted(groups, key=error_alone.__getitem__, reverse=True)
    for count in range(1, len(groups) + 1):
        kept = [group for group in groups if group in worst_first[:count]]
        error = error_with(kept)
        if error <= limit:
            return kept, error
    return None


def _probe(model: onnx.ModelProto) -> ProbeRunner:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trial.onnx"
        save_model(model, path)
        return ProbeRunner("debug", path, Signature.of(model, []))
