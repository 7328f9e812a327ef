"""Which runner a stage gets on a backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from stagecast.errors import BackendError
from stagecast.model.stages import Backend, GraphStage
from stagecast.runtime.backends.pytorch import AcceleratedRunner, TorchRunner
from stagecast.runtime.backends.runner import Runner, Tensors, check_range
from stagecast.runtime.backends.target import Target
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.paths import VariantPaths
from stagecast.runtime.records import DeployedGraph


class _WithinProfile(TorchRunner):
    """Runs the module, but refuses the shapes that its engine would, so that all backends take the same frames."""

    def __init__(self, label: str, stage: GraphStage, deployed: DeployedGraph, device: torch.device) -> None:
        super().__init__(stage, device)
        self._label = label
        self._specs = deployed.graph.signature.inputs
        self._profile = deployed.build.profile

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        for name, limits in self._profile.items():
            # An empty input is padded for an engine, and a module takes it as it is.
            if name in self._specs and inputs[name].numel():
                check_range(self._label, name, self._specs[name], inputs[name], limits)
        return super().__call__(inputs)


@dataclass(frozen=True)
class RunnerFactory:
    model: str
    paths: VariantPaths
    target: Target
    plugin_libraries: Sequence[Path] = ()
    cuda_graphs: bool = True

    def in_pipeline(self, stage: GraphStage, deployed: DeployedGraph, backend: Backend, device: torch.device) -> Runner:
        """What runs the stage when the whole model runs."""
        if backend is Backend.TENSORRT and deployed.accelerated:
            return AcceleratedRunner(stage, deployed.graph.precision, device)
        if backend is Backend.PYTORCH or backend in stage.torch_fallback_backends:
            runner = _WithinProfile(f"{self.model}/{stage.name}", stage, deployed, device)
            if backend is not Backend.PYTORCH:
                runner.executed_by += f", as the declared fallback for {backend}"
            return runner
        return self.own(stage, deployed, backend, device)

    def own(self, stage: GraphStage, deployed: DeployedGraph, backend: Backend, device: torch.device) -> Runner:
        """The backend's own runner of the stage, with no fallback and no accelerated module in its place."""
        label = f"{self.model}/{stage.name}"
        signature = deployed.graph.signature
        build = deployed.build
        if backend is Backend.PYTORCH:
            return TorchRunner(stage, device)
        if backend is Backend.ONNX:
            from stagecast.runtime.backends.onnx_runtime import OnnxRunner  # loads CUDA libraries of its own

            return OnnxRunner(label, self.paths.onnx(stage.name), signature, device, build.profile)
        if build.status != "built":
            raise BackendError(f"{label}: no engine was built. {build.reason}")
        engine = self.paths.engine(stage.name)
        return TensorRTRunner(
            label,
            engine,
            signature,
            build.profile,
            self.target,
            device,
            self.plugin_libraries,
            self.cuda_graphs,
        )
