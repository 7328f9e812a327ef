"""Running an engine on PyTorch's tensors, in order with PyTorch's current stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from stagecast.errors import BackendError
from stagecast.runtime.backends.cuda_graphs import Replayer, recording
from stagecast.runtime.backends.runner import GraphRunner, Tensors
from stagecast.runtime.backends.signature import Profile, Signature
from stagecast.runtime.backends.target import Target
from stagecast.runtime.backends.tensorrt_engine import ALIGNMENT, Context, Engine


@dataclass
class _Bound:
    """An execution context, with the memory for the shapes that it was last given."""

    context: Context
    shapes: list[torch.Size] | None = None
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
        with torch.cuda.device(self.device):
            self.engine = Engine(label, path, target, plugin_libraries)
        self._specialize = specialize
        self._direct: _Bound | None = None
        self._scratch = torch.empty(0, dtype=torch.uint8, device=self.device)
        self._stream = torch.cuda.Stream(self.device)
        self.capturable = not signature.waits_for_host
        self._replayer: Replayer[Tensors] | None = Replayer(self.device) if replay and self.capturable else None
        self._key = object()  # its key in a recording's resources; `self` would make a reference cycle
        self.executed_by = f"{target.package} {target.version} on {torch.cuda.get_device_name(self.device)}"

    def execute(self, inputs: Tensors) -> Tensors:
        with torch.cuda.device(self.device):
            replayed = None
            # Inside a pipeline's recording the engine becomes part of that graph, and needs none of its own.
            if self._replayer and recording.get() is None:
                replayed = self._replayer(self._enqueue, inputs)
            return replayed or self._enqueue(inputs)

    def _enqueue(self, inputs: Tensors) -> Tensors:
        bound = self._bound()
        # A view into a larger tensor may start anywhere.
        inputs = {name: t.clone() if t.data_ptr() % ALIGNMENT else t for name, t in inputs.items()}
        shapes = [tensor.shape for tensor in inputs.values()]
        if shapes != bound.shapes:
            bound.shapes = None  # if resizing fails halfway, the next call must resize again
            self._resize(bound, inputs)
            bound.shapes = shapes
        for name, tensor in (inputs | bound.outputs).items():
            # An empty tensor has no memory, but TensorRT wants an address all the same.
            bound.context.bind(name, tensor.data_ptr() or self._scratch.data_ptr())

        stream = current = torch.cuda.current_stream()
        # On the default stream TensorRT would synchronize the whole device.
        if current.cuda_stream == 0:
            stream = self._stream
            stream.wait_stream(current)
        bound.context.enqueue(stream.cuda_stream)
        if stream is not current:
            current.wait_stream(stream)
        return dict(bound.outputs)

    def _bound(self) -> _Bound:
        # A CUDA graph holds its context's state, so each graph gets a context that nothing else changes.
        resources = recording.get()
        if resources is not None:
            if self._key not in resources:
                resources[self._key] = _Bound(self.engine.new_context(specialize=True))
            return resources[self._key]
        self._direct = self._direct or _Bound(self.engine.new_context(self._specialize))
        return self._direct

    def _resize(self, bound: _Bound, inputs: Tensors) -> None:
        context = bound.context
        specs = self.signature.outputs
        output_shapes = context.resize({name: tensor.shape for name, tensor in inputs.items()}, specs)
        for name, shape in output_shapes.items():
            bound.outputs[name] = torch.empty(shape, dtype=getattr(torch, specs[name].dtype), device=self.device)
        # Contexts of one runner never run at once, so they share the largest scratch memory so far.
        needed = context.scratch_size()
        if needed > len(self._scratch):
            self._scratch = torch.empty(needed, dtype=torch.uint8, device=self.device)
        bound.scratch = self._scratch  # keeps it alive for this context once a larger one replaces it
        context.use_scratch(bound.scratch.data_ptr(), len(bound.scratch))
