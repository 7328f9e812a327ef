"""The range probe behind a runner's contract."""

import math
from pathlib import Path

import onnx
import torch

from stagecast.graph.precision.probe import RangeProbe
from stagecast.runtime.backends.runner import GraphRunner, Tensors
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.records import DeployedGraph
from stagecast.runtime.runners import RunnerFactory


class ProbeRunner(GraphRunner):
    """True half-precision rounding on the CPU. It can show a fault, but it is not what ships."""

    capturable = False
    executed_by = "the range probe on cpu"

    def __init__(self, label: str, path: Path, signature: Signature) -> None:
        super().__init__(label, signature, "cpu")
        self._probe = RangeProbe(onnx.load(path))
        self.first_overflow: str | None = None

    @classmethod
    def of(cls, factory: RunnerFactory, stage: str, deployed: DeployedGraph) -> "ProbeRunner":
        return cls(f"{factory.model}/{stage}", factory.paths.onnx(stage), deployed.graph.signature)

    def execute(self, inputs: Tensors) -> Tensors:
        widened = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
        reading = self._probe.run({name: tensor.numpy() for name, tensor in widened.items()})
        overflows = (name for name, peak in reading.peaks.items() if not math.isfinite(peak))
        self.first_overflow = self.first_overflow or next(overflows, None)
        return {
            name: torch.from_numpy(array).to(getattr(torch, self.signature.outputs[name].dtype))
            for name, array in reading.outputs.items()
        }
