"""One shipped graph against its module, on the reference's own inputs, so that a failure names its stage."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from stagecast.model.config import Endpoint, Scenario, float_precision
from stagecast.model.stages import Backend, GraphStage
from stagecast.runtime.backends.engine_layers import executed_precisions
from stagecast.runtime.backends.pytorch import AcceleratedRunner, TorchRunner
from stagecast.runtime.backends.runner import Runner, Tensors, usable_device
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from stagecast.runtime.records import DeployedGraph
from stagecast.runtime.runners import RunnerFactory
from stagecast.verify.comparison import Comparison, Frame, Reference, recording_errors, rounded_references
from stagecast.verify.edge_frames import at_other_sizes, fullest, refusal
from stagecast.verify.graph_outputs import GraphOutputs
from stagecast.verify.measurements import Check, Measurements, Role
from stagecast.verify.probe_runner import ProbeRunner
from stagecast.verify.scenarios import choose_scenarios, computed_precision, reference_endpoint


class StageVerifier:
    def __init__(self, stage: GraphStage, deployed: DeployedGraph, factory: RunnerFactory, frames: list[Frame]) -> None:
        self._stage = stage
        self._deployed = deployed
        self._factory = factory
        self._frames = frames
        self._pytorch = reference_endpoint(factory.target)
        self._reference = cache(lambda endpoint: Reference(self._open(endpoint)))
        self._rounded = cache(lambda precision: rounded_references(self._open(self._pytorch), precision))
        self._result = Measurements()
        self.engine: TensorRTRunner | None = None  # once it has run

    def measure(self, configured: Sequence[Scenario] | None) -> Measurements:
        stage = self._stage
        deployed = self._deployed
        pytorch = self._pytorch
        self._result = Measurements()
        precision = deployed.graph.precision
        built = deployed.build.status == "built"
        scenarios, self._result.not_run = choose_scenarios(configured, self._factory.target, [precision], built)
        frames = [*self._frames, *self._ends_of_profile()]
        self._check(Role.REPEAT, pytorch, str(pytorch), partial(self._open, pytorch), frames[:1], precision)

        for scenario in scenarios:
            ref, test = scenario.ref, scenario.test
            computed = computed_precision(precision, test.backend, self._factory.target)
            if test.backend is Backend.TENSORRT and deployed.accelerated:
                accelerated = partial(AcceleratedRunner, stage, precision, test.device)
                label = f"accelerated/{test.device}"
                self._check(Role.ACCELERATED, ref, label, accelerated, frames, float_precision(computed))
            if not {ref.backend, test.backend} & set(stage.torch_fallback_backends):
                self._check(Role.BACKEND, ref, str(test), partial(self._open, test), frames, computed)

        runs_engine = built and any(each.test.backend is Backend.TENSORRT for each in scenarios)
        if precision != "fp32" and not runs_engine and Backend.ONNX not in stage.torch_fallback_backends:
            probe = partial(ProbeRunner.of, self._factory, stage.name, deployed)
            self._check(Role.PROBE, pytorch, "range probe", probe, self._frames, precision)
        return self._result

    def _open(self, endpoint: Endpoint) -> Runner:
        return self._factory.own(self._stage, self._deployed, endpoint.backend, usable_device(endpoint.device))

    def _check(
        self, role: Role, ref: Endpoint, test: str, open_test: Callable[[], Runner], frames: list[Frame], precision: str
    ) -> None:
        check = Check(subject=self._stage.name, role=role, ref=str(ref), test=test, precision=precision)
        self._result.checks.append(check)
        with recording_errors(check):
            runner = open_test()
            check.executed_by = {self._stage.name: runner.executed_by}
            task = GraphOutputs(self._stage, self._deployed.graph.signature)
            comparison = Comparison(check, self._reference(ref), task)
            # A shape that comes twice is replayed as a CUDA graph, which must hold as well.
            comparison.run(frames, runner, repeats=2 if runner.device.type == "cuda" else 1)
            if role is not Role.REPEAT:
                comparison.explain(frames, self._rounded(precision))
            if isinstance(runner, TensorRTRunner):
                self._inspect(runner, check)
            if isinstance(runner, ProbeRunner) and runner.first_overflow:
                check.hint = f"the first tensor that is not finite is '{runner.first_overflow}'"

    def _inspect(self, engine: TensorRTRunner, check: Check) -> None:
        """Note in which precision each layer ran, and how many attention layers were fused."""
        layers = engine.engine.layers()
        self.engine = engine
        graph = self._deployed.graph
        self._result.ran_in = executed_precisions(layers, {layer.name for layer in graph.layers})
        if written := graph.rewrites.get("fuse_export_attention"):
            kernels = sum("mha" in layer.name.lower() for layer in layers)
            further_parts = sum(graph.rewrites.get(name, 0) for name in ("split_queries", "split_keys"))
            fused = min(max(kernels - further_parts, 0), written)
            outcome = "" if fused == written else "; the others run as separate products, which is slower"
            check.notes.append(f"{self._stage.name}: TensorRT fused {fused} of {written} attention layers{outcome}")

    def _ends_of_profile(self) -> Iterator[Frame]:
        """The fullest frame at the smallest and the largest shape, if the module takes those."""
        # Cutting a frame can leave an index out of range. That crashes a GPU, so the CPU tries it first.
        on_cpu = Reference(TorchRunner(self._stage, "cpu"), remember=False)
        frames = list(at_other_sizes(fullest(self._frames), self._stage.inputs, self._deployed.build.profile))
        for frame in frames:
            is_cut_for_a_gpu = frame is frames[0] and self._pytorch.device != "cpu"
            reference = on_cpu if is_cut_for_a_gpu else self._expected
            if reason := refusal(reference, frame):
                self._result.not_run.append(reason)
            else:
                yield frame

    def _expected(self, frame: Frame) -> Tensors:
        return self._reference(self._pytorch)(frame)
