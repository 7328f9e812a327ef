"""The first node at which a shipped graph's values depart from those of the fp32 graph that it came from.

Both run with every tensor exposed. Such a copy can point at a fault, but it is not what ships.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import element_type, export_graph, import_graph
from stagecast.graph.passes.names import modules_of
from stagecast.graph.precision.probe import FLOAT, HALF_TYPES

# Rounding moves a tensor by about this share of its largest value; a departure is well above it.
ROUNDING = {"fp32": 1e-4, "fp16": 1e-3, "bf16": 8e-3, "int8": 8e-3, "fp8": 2e-2}
DEPARTURE_FACTOR = 10  # times ROUNDING
GROWTH_FACTOR = 4  # times the error of the node's inputs
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Departure:
    node: str
    operator: str
    error: float  # a share of the reference's largest value; infinite where a value is not finite
    error_before: float

    @property
    def module(self) -> str:
        return modules_of(self.node)[0]


def exposed(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of the model in which every float tensor of a known shape is an output."""
    graph = import_graph(model)
    known = {tensor.name for tensor in graph.outputs}
    for node in graph.nodes:
        for tensor in node.outputs:
            is_float = element_type(tensor) in (FLOAT, *HALF_TYPES.values())
            if is_float and tensor.shape is not None and tensor.name not in known:
                graph.outputs.append(tensor)
    return export_graph(graph)


def first_departure(
    shipped: onnx.ModelProto, expected: Arrays, actual: Arrays, precision: str
) -> tuple[Departure | None, Departure | None]:
    """The first node whose error is far above rounding and its inputs', and the node that adds the most."""
    errors: dict[str, float] = {}
    steps = []
    for node in import_graph(shipped).nodes:
        before = max((errors.get(tensor.name, 0.0) for tensor in node.inputs), default=0.0)
        for tensor in node.outputs:
            error = _error(tensor, expected, actual, otherwise=before)
            errors[tensor.name] = error
            steps.append(Departure(node.name, node.op, error, before))
    floor = DEPARTURE_FACTOR * ROUNDING[precision]
    departures = (step for step in steps if step.error > max(floor, GROWTH_FACTOR * step.error_before))
    first = next(departures, None)
    largest = max(steps, key=lambda step: np.nan_to_num(step.error - step.error_before), default=None)
    return first, largest


def _error(tensor: gs.Tensor, expected: Arrays, actual: Arrays, otherwise: float) -> float:
    # The precision pass renames the tensor that feeds a Cast or a Transpose at the graph's border.
    name = tensor.name.removesuffix("/half").removesuffix("/channels_first")
    if name not in expected or tensor.name not in actual or expected[name].shape != actual[tensor.name].shape:
        return otherwise
    reference, test = expected[name].astype(np.float32), actual[tensor.name].astype(np.float32)
    finite = np.isfinite(reference)
    if not np.isfinite(test[finite]).all():
        return np.inf
    largest_gap = np.abs(test - reference)[finite].max(initial=0)
    magnitude = np.abs(reference[finite]).max(initial=1e-30)
    return float(largest_gap / magnitude)
