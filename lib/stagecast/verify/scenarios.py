"""Which pairs of backends are compared."""

from collections.abc import Sequence

from stagecast.model.config import Endpoint, Scenario
from stagecast.model.stages import Backend
from stagecast.runtime.backends.target import Target
from stagecast.runtime.records import Manifest


def _against_pytorch(backend: Backend, device: str) -> Scenario:
    return Scenario(ref=Endpoint(backend=Backend.PYTORCH, device=device), test=Endpoint(backend=backend, device=device))


def choose_scenarios(
    configured: Sequence[Scenario] | None, target: Target, precisions: Sequence[str], engines_built: bool
) -> tuple[list[Scenario], list[str]]:
    """The scenarios to run, and what goes unchecked. `precisions` are those of the graphs concerned."""
    scenarios = list(configured or [])
    not_run = []
    if configured is None:
        if "bf16" in precisions:
            not_run.append("ONNX Runtime: its CPU provider has no bf16 kernels")
        else:
            scenarios.append(_against_pytorch(Backend.ONNX, "cpu"))
        if not target.is_portable and "bf16" not in precisions:
            if _onnx_runtime_has_cuda():
                scenarios.append(_against_pytorch(Backend.ONNX, "cuda"))
            else:
                not_run.append("ONNX Runtime on cuda: its CUDA provider is not available")
    # No list of scenarios can leave out the engines where they can run: the verdict is about them.
    covers_engines = any(
        (each.ref.backend, each.test.backend) == (Backend.PYTORCH, Backend.TENSORRT) for each in scenarios
    )
    if not covers_engines and not target.is_portable and engines_built:
        scenarios.append(_against_pytorch(Backend.TENSORRT, "cuda"))
    return scenarios, not_run


def pipeline_scenarios(manifest: Manifest, configured: Sequence[Scenario] | None) -> tuple[list[Scenario], list[str]]:
    graphs = manifest.graphs.values()
    built = all(graph.build.status in ("built", "fallback") for graph in graphs)
    return choose_scenarios(configured, manifest.target, [graph.graph.precision for graph in graphs], built)


def reference_endpoint(target: Target) -> Endpoint:
    return Endpoint(backend=Backend.PYTORCH, device="cpu" if target.is_portable else "cuda")


def runnable_endpoints(manifest: Manifest) -> list[Endpoint]:
    """The reference, then every backend that can run the whole variant here."""
    scenarios, _ = pipeline_scenarios(manifest, None)
    return [reference_endpoint(manifest.target), *(each.test for each in scenarios)]


def _onnx_runtime_has_cuda() -> bool:
    from stagecast.runtime.backends.onnx_runtime import has_cuda_provider

    return has_cuda_provider()


def computed_precision(precision: str, backend: Backend, target: Target) -> str:
    return "tf32" if precision == "fp32" and backend is Backend.TENSORRT and target.uses_tf32 else precision
