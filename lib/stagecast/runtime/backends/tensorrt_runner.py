"""Running an engine on PyTorch's tensors, in order with PyTorch's current stream."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stagecast.errors import BackendError
from stagecast.runtime.backends.cuda_graphs import Replayer, recording
from stagecast.runtime.backends.engine_layers import EngineLayer, read_layers
from stagecast.runtime.backends.runner import GraphRunner, Tensors
from stagecast.runtime.backends.signature import Profile, Signature
from stagecast.runtime.backends.target import Target
from stagecast.runtime.backends.tensorrt_library import library_for

if TYPE_CHECKING:
    import tensorrt

ALIGNMENT = 256  # bytes; a view into a larger tensor may start anywhere


@dataclass
class _Bound:
    """An execution context, and what it was last told, so that only changes are told again."""

    context: tensorrt.IExecutionContext
    owners: tuple[object, ...]  # must outlive the context, in whatever order Python frees the runner's parts
    shapes: list[torch.Size] | None = None
    addresses: dict[str, int] = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    scratch: torch.Tensor | None = None


class TensorRTRunner(GraphRunner):
    """With `replay`, a repeated shape runs as a CUDA graph.

    TensorRT-RTX can compile faster kernels for one shape. A CUDA graph gets them, and with `specialize` so does
    every other call, which then waits for them.
    """

    def __init__(
        self,
        label: str,
        path: Path,
        signature: Signature,
        profile: Profile,
        target: Target,
        device: torch.device | str = "cuda",
        plugin_libraries: Sequence[Path] = (),
        replay: bool = True,
        specialize: bool = False,
    ) -> None:
        super().__init__(label, signature, device, profile)
        if self.device.type != "cuda":
            raise BackendError(f"{label}: TensorRT runs only on a CUDA device, not on '{self.device}'.")
        target.check_machine(self.device.index)
        self._library = library = library_for(target)
        library.load_plugins(plugin_libraries)
        with torch.cuda.device(self.device):
            self._runtime: tensorrt.Runtime = library.check(library.module.Runtime(library.logger), "start")
            self.engine = library.check(self._runtime.deserialize_cuda_engine(path.read_bytes()), f"load {path}")
        self._specialize = specialize
        self._kernel_cache: Any = None
        self._stored_kernels = b""
        self._runtime_configs: dict[bool, Any] = {}
        self._direct: _Bound | None = None
        self._scratch = torch.empty(0, dtype=torch.uint8, device=self.device)
        self._stream = torch.cuda.Stream(self.device)
        self.capturable = not signature.waits_for_host
        self._replayer: Replayer[Tensors] | None = Replayer(self.device) if replay and self.capturable else None
        self._key = object()  # among a recording's resources, where the runner itself would make a cycle
        self.executed_by = f"{target.package} {target.version} on {torch.cuda.get_device_name(self.device)}"

    def execute(self, inputs: Tensors) -> Tensors:
        with torch.cuda.device(self.device):
            replayed = self._replayer(self._enqueue, inputs) if self._replayer and recording.get() is None else None
            return replayed or self._enqueue(inputs)

    def layers(self) -> list[EngineLayer]:
        inspector = self._library.check(self.engine.create_engine_inspector(), "inspect the engine")
        return read_layers(inspector.get_engine_information(self._library.module.LayerInformationFormat.JSON))

    def compiled_kernels(self) -> bytes:
        """What TensorRT-RTX has compiled for this card so far. Standard TensorRT's kernels are in the engine."""
        if not self._kernel_cache:
            return b""
        return bytes(self._library.check(self._kernel_cache.serialize(), f"save the kernels of {self.label}"))

    def use_kernels(self, compiled: bytes) -> None:
        """Before the first call."""
        self._stored_kernels = compiled

    def _enqueue(self, inputs: Tensors) -> Tensors:
        bound, check = self._bound(), self._library.check
        inputs = {name: t.clone() if t.data_ptr() % ALIGNMENT else t for name, t in inputs.items()}
        if (shapes := [tensor.shape for tensor in inputs.values()]) != bound.shapes:
            bound.shapes = None
            self._resize(bound, inputs)
            bound.shapes = shapes
        for name, tensor in (inputs | bound.outputs).items():
            # An empty tensor has no memory, but TensorRT wants an address all the same.
            address = tensor.data_ptr() or self._scratch.data_ptr()
            if bound.addresses.get(name) != address:
                check(bound.context.set_tensor_address(name, address), f"bind {name} of {self.label}")
                bound.addresses[name] = address

        stream = current = torch.cuda.current_stream()
        # On the default stream TensorRT would synchronize the whole device.
        if current.cuda_stream == 0:
            stream = self._stream
            stream.wait_stream(current)
        check(bound.context.execute_async_v3(stream.cuda_stream), f"run {self.label}")
        if stream is not current:
            current.wait_stream(stream)
        return dict(bound.outputs)

    def _bound(self) -> _Bound:
        # A CUDA graph holds its context's state, so each graph gets a context that nothing else changes.
        if (resources := recording.get()) is not None:
            if self._key not in resources:
                resources[self._key] = self._new_context(specialize=True)
            return resources[self._key]
        self._direct = self._direct or self._new_context(self._specialize)
        return self._direct

    def _new_context(self, specialize: bool) -> _Bound:
        trt, check = self._library.module, self._library.check
        options: Any = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._library.is_rtx:
            if specialize not in self._runtime_configs:
                config: Any = check(self.engine.create_runtime_config(), "create a runtime config")
                config.set_execution_context_allocation_strategy(options)
                strategy = trt.DynamicShapesKernelSpecializationStrategy
                # Never LAZY: compiling in the background has crashed release 1.5.
                config.dynamic_shapes_kernel_specialization_strategy = strategy.EAGER if specialize else strategy.NONE
                self._kernel_cache = self._kernel_cache or self._new_kernel_cache(config)
                check(config.set_runtime_cache(self._kernel_cache), "share its kernel cache")
                self._runtime_configs[specialize] = config
            options = self._runtime_configs[specialize]
        context = check(self.engine.create_execution_context(options), f"prepare {self.label} to run")
        return _Bound(context, (self._library, self._runtime, self.engine, self._kernel_cache, options))

    def _new_kernel_cache(self, config: Any) -> Any:
        cache = self._library.check(config.create_runtime_cache(), "create a kernel cache")
        stored, self._stored_kernels = self._stored_kernels, b""
        if stored and not cache.deserialize(stored):
            warnings.warn(f"{self.label}: its kernels do not fit this driver, and are compiled again.", stacklevel=2)
            self._library.check(cache.reset(), "empty the kernel cache")
        return cache

    def _resize(self, bound: _Bound, inputs: Tensors) -> None:
        context = bound.context
        for name, tensor in inputs.items():
            shape: Any = tuple(tensor.shape)
            self._library.check(context.set_input_shape(name, shape), f"give {name} of {self.label} shape {shape}")
        for name, border in self.signature.outputs.items():
            dims = context.get_tensor_shape(name)
            self._library.check(dims.__len__() >= 0, f"size {name} of {self.label} for these inputs")
            shape = tuple(dims[axis] for axis in range(len(dims)))
            if min(shape, default=0) < 0:
                raise BackendError(
                    f"{self.label}: the size of {name} depends on the values of the inputs. Give the graph "
                    "a fixed size, or move the selection to a TorchStage."
                )
            bound.outputs[name] = torch.empty(shape, dtype=getattr(torch, border.dtype), device=self.device)
        # Contexts of one runner never run at once, so they share the largest scratch memory so far.
        needed = max(context.update_device_memory_size_for_shapes(), ALIGNMENT)
        if needed > len(self._scratch):
            self._scratch = torch.empty(needed, dtype=torch.uint8, device=self.device)
        bound.scratch = self._scratch
        context.set_device_memory(bound.scratch.data_ptr(), len(bound.scratch))
