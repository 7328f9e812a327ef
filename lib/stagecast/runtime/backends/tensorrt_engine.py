"""A loaded engine and its execution contexts. The runners bring the memory, from torch or from the driver."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stagecast.errors import BackendError
from stagecast.runtime.backends.engine_layers import EngineLayer, read_layers
from stagecast.runtime.backends.target import Target
from stagecast.runtime.backends.tensorrt_library import Library, library_for

if TYPE_CHECKING:
    import tensorrt

ALIGNMENT = 256  # bytes, of every address that an engine is given
Shape = tuple[int, ...]


class Engine:
    """An engine, loaded onto the current CUDA device. `label` is `<model>/<stage>`, for messages."""

    def __init__(self, label: str, path: Path, target: Target, plugin_libraries: Sequence[Path] = ()) -> None:
        self._label = label
        self._library = library = library_for(target)
        library.load_plugins(plugin_libraries)
        self._runtime: tensorrt.Runtime = library.check(library.module.Runtime(library.logger), "start")
        self._engine = library.check(self._runtime.deserialize_cuda_engine(path.read_bytes()), f"load {path}")
        self._kernel_cache: Any = None
        self._stored_kernels = b""
        self._runtime_configs: dict[bool, Any] = {}

    def layers(self) -> list[EngineLayer]:
        inspector = self._library.check(self._engine.create_engine_inspector(), "inspect the engine")
        return read_layers(inspector.get_engine_information(self._library.module.LayerInformationFormat.JSON))

    def compiled_kernels(self) -> bytes:
        """What TensorRT-RTX has compiled for this card so far. Standard TensorRT's kernels are in the engine."""
        if not self._kernel_cache:
            return b""
        return bytes(self._library.check(self._kernel_cache.serialize(), f"save the kernels of {self._label}"))

    def use_kernels(self, compiled: bytes) -> None:
        """Start from what `compiled_kernels` gave. It must be called before the first `new_context`."""
        self._stored_kernels = compiled

    def new_context(self, specialize: bool) -> Context:
        """With `specialize`, TensorRT-RTX compiles faster kernels for each shape, and the call waits for them."""
        trt = self._library.module
        check = self._library.check
        options: Any = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._library.is_rtx:
            if specialize not in self._runtime_configs:
                config: Any = check(self._engine.create_runtime_config(), "create a runtime config")
                config.set_execution_context_allocation_strategy(options)
                strategy = trt.DynamicShapesKernelSpecializationStrategy
                # Never LAZY: compiling in the background has crashed release 1.5.
                config.dynamic_shapes_kernel_specialization_strategy = strategy.EAGER if specialize else strategy.NONE
                self._kernel_cache = self._kernel_cache or self._new_kernel_cache(config)
                check(config.set_runtime_cache(self._kernel_cache), "share its kernel cache")
                self._runtime_configs[specialize] = config
            options = self._runtime_configs[specialize]
        context = check(self._engine.create_execution_context(options), f"prepare {self._label} to run")
        return Context(self._label, self._library, context, (self._runtime, self._engine, self._kernel_cache, options))

    def _new_kernel_cache(self, config: Any) -> Any:
        cache = self._library.check(config.create_runtime_cache(), "create a kernel cache")
        stored = self._stored_kernels
        self._stored_kernels = b""
        if stored and not cache.deserialize(stored):
            warnings.warn(f"{self._label}: its kernels do not fit this driver, and are compiled again.", stacklevel=2)
            self._library.check(cache.reset(), "empty the kernel cache")
        return cache


class Context:
    """An execution context. It is told only the addresses that have changed."""

    def __init__(
        self, label: str, library: Library, context: tensorrt.IExecutionContext, owners: tuple[object, ...]
    ) -> None:
        self._context = context
        self._owners = owners  # must outlive the context, in whatever order Python frees a runner's parts
        self._label = label
        self._check = library.check
        self._addresses: dict[str, int] = {}

    def resize(self, inputs: Mapping[str, Sequence[int]], outputs: Iterable[str]) -> dict[str, Shape]:
        """Give the inputs these shapes. Returns those of the outputs."""
        for name, sizes in inputs.items():
            shape: Any = tuple(sizes)
            self._check(self._context.set_input_shape(name, shape), f"give {name} of {self._label} shape {shape}")
        return {name: self._output_shape(name) for name in outputs}

    def scratch_size(self) -> int:
        """In bytes, for the present shapes."""
        return max(self._context.update_device_memory_size_for_shapes(), ALIGNMENT)

    def use_scratch(self, address: int, size: int) -> None:
        self._context.set_device_memory(address, size)

    def bind(self, name: str, address: int) -> None:
        if self._addresses.get(name) != address:
            self._check(self._context.set_tensor_address(name, address), f"bind {name} of {self._label}")
            self._addresses[name] = address

    def enqueue(self, stream: int) -> None:
        self._check(self._context.execute_async_v3(stream), f"run {self._label}")

    def _output_shape(self, name: str) -> Shape:
        dims = self._context.get_tensor_shape(name)
        # TensorRT reports failure as a rank of -1, for which `len` would raise.
        self._check(dims.__len__() >= 0, f"size {name} of {self._label} for these inputs")
        shape = tuple(dims[axis] for axis in range(len(dims)))
        if min(shape, default=0) < 0:
            raise BackendError(
                f"{self._label}: the size of {name} depends on the values of the inputs. Give the graph "
                "a fixed size, or move the selection to a TorchStage."
            )
        return shape
