"""One graph against its module, on the reference's own inputs, so that a failure names its stage."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from stagecast.errors import describe
from stagecast.model.config import Endpoint, Scenario
from stagecast.model.stages import Backend, GraphStage
from stagecast.runtime.backends.engine_layers import executed_precisions
from stagecast.runtime.backends.pytorch import AcceleratedRunner, TorchRunner
from stagecast.runtime.backends.runner import Runner, Tensors, usable_device
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.records import DeployedGraph
from stagecast.runtime.runners import RunnerFactory
from stagecast.verify.comparator import compare_outputs
from stagecast.verify.measurements import Check, Measurements, Role
from stagecast.verify.probe_runner import ProbeRunner
from stagecast.verify.scenarios import choose_scenarios, reference_endpoint


@dataclass(frozen=True)
class Case:
    inputs: Callable[[], Tensors]
    label: str = ""  # empty for a recorded frame


class StageVerifier:
    def __init__(
        self, stage: GraphStage, deployed: DeployedGraph, factory: RunnerFactory, frames: Sequence[Path]
    ) -> None:
        self._stage, self._deployed, self._factory = stage, deployed, factory
        self._cases = [Case(partial(safetensors.torch.load_file, path)) for path in frames]
        self._result = Measurements()
        self.engine: TensorRTRunner | None = None  # once it has run
        self._expected: dict[tuple[Endpoint, int], Tensors] = {}

    def measure(self, configured: Sequence[Scenario] | None) -> Measurements:
        stage, deployed, target = self._stage, self._deployed, self._factory.target
        precision, built = deployed.graph.precision, deployed.build.status == "built"
        scenarios, self._result.not_run = choose_scenarios(configured, target, [precision], built)
        self._cases += self._edges_of_profile()
        pytorch = reference_endpoint(target)
        self._check(Role.REPEAT, pytorch, str(pytorch), partial(self._open, pytorch), self._cases[:1])

        for scenario in scenarios:
            ref, test = scenario.ref, scenario.test
            if test.backend is Backend.TENSORRT and deployed.accelerated:
                accelerated = partial(AcceleratedRunner, stage, precision, test.device)
                self._check(Role.ACCELERATED, ref, f"accelerated/{test.device}", accelerated, self._cases)
            if not {ref.backend, test.backend} & set(stage.torch_fallback_backends):
                self._check(Role.BACKEND, ref, str(test), partial(self._open, test), self._cases)

        runs_engine = any(each.test.backend is Backend.TENSORRT for each in scenarios) and built
        if precision != "fp32" and not runs_engine and Backend.ONNX not in stage.torch_fallback_backends:
            label = f"{self._factory.model}/{stage.name}"
            probe = partial(ProbeRunner, label, self._factory.paths.onnx(stage.name), deployed.graph.signature)
            self._check(Role.PROBE, pytorch, "range probe", probe, [case for case in self._cases if not case.label])
        return self._result

    def _open(self, endpoint: Endpoint) -> Runner:
        return self._factory.own(self._stage, self._deployed, endpoint.backend, usable_device(endpoint.device))

    def _check(self, role: Role, ref: Endpoint, test: str, open_test: Callable[[], Runner], cases: list[Case]) -> None:
        check = Check(subject=self._stage.name, role=role, ref=str(ref), test=test)
        self._result.checks.append(check)
        case = Case(dict)
        try:
            runner, reference = open_test(), self._open(ref)
            check.executed_by = {self._stage.name: runner.executed_by}
            for number, case in enumerate(cases):
                inputs = case.inputs()
                if (ref, number) not in self._expected:
                    # Copies: a module may write to its inputs, and a runner reuses its outputs.
                    self._expected[ref, number] = _copies(reference(_copies(inputs)))
                # A shape that comes twice is replayed as a CUDA graph, which must hold as well.
                for _ in range(2 if runner.device.type == "cuda" and not case.label else 1):
                    actual, signature = runner(_copies(inputs)), self._deployed.graph.signature
                    differences = compare_outputs(self._expected[ref, number], actual, inputs, self._stage, signature)
                    check.add({f"{name}{case.label}": each for name, each in differences.items()})
                check.frames += not case.label
            if isinstance(runner, TensorRTRunner):
                self._inspect(runner, check)
            if isinstance(runner, ProbeRunner) and runner.first_overflow:
                check.hint = f"the first tensor that is not finite is '{runner.first_overflow}'"
        except Exception as error:  # whatever stops a check is its result
            check.error = f"{case.label.strip(' @')}: " * bool(case.label) + describe(error)

    def _inspect(self, engine: TensorRTRunner, check: Check) -> None:
        self.engine, layers, graph = engine, engine.layers(), self._deployed.graph
        self._result.ran_in = executed_precisions(layers, {layer.name for layer in graph.layers})
        if written := graph.rewrites.get("fuse_export_attention"):
            fused = sum("mha" in layer.name.lower() for layer in layers)
            outcome = "" if fused >= written else "; the others run as separate products, which is slower"
            check.notes.append(f"{self._stage.name}: TensorRT fused {fused} of {written} attention layers{outcome}")

    def _edges_of_profile(self) -> Iterator[Case]:
        """A frame cut or repeated to the profile's ends. A size that was traced as a constant shows here."""
        profile = self._deployed.build.profile
        source = max(self._cases, key=lambda case: min(tensor.numel() for tensor in case.inputs().values()))
        for end, word in (("min", "smallest"), ("max", "largest")) if profile else ():
            shapes = {name: getattr(limits, end) for name, limits in profile.items()}
            case = Case(partial(self._resized, source, shapes), f" @ {word} shape")
            try:
                # A cut can leave an index out of range, which is an error on the CPU but a crash on a GPU.
                on_gpu = end == "max" and not self._factory.target.is_portable and torch.cuda.is_available()
                outputs = TorchRunner(self._stage, "cuda" if on_gpu else "cpu")(case.inputs())
                if any(tensor.isnan().any() for tensor in outputs.values()):
                    raise ValueError("it gives NaN")
            except Exception as error:
                cause = describe(error).splitlines()[0]
                self._result.not_run.append(f"the {word} shape: the module refuses a resized frame ({cause})")
            else:
                yield case

    def _resized(self, source: Case, shapes: dict[str, list[int]]) -> Tensors:
        frame = source.inputs()
        inputs = {name: frame[name] for name in self._stage.inputs}
        for name, shape in shapes.items():
            for axis, size in enumerate(shape):
                if size != (present := inputs[name].shape[axis]):
                    inputs[name] = inputs[name].index_select(axis, torch.arange(size) % present)
        return inputs


def _copies(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}
