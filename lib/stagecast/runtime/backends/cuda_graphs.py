"""Recording a function of tensors as CUDA graphs, one for each set of input shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]

SMALLEST_BUCKET = 4096
MOST_GRAPHS = 24

# Set while a function is rehearsed and recorded. A runner keeps here what must belong to that one
# graph and live as long as it does, such as a TensorRT execution context.
recording: ContextVar[dict[object, Any] | None] = ContextVar("recording", default=None)


def bucket_size(rows: int) -> int:
    """The next of 4096, 6144, 8192, 12288, ...: at most a third of a bucket is padding."""
    power = max(1 << (rows - 1).bit_length(), SMALLEST_BUCKET)
    return power * 3 // 4 if power > SMALLEST_BUCKET and rows <= power * 3 // 4 else power


class Recording(Generic[T]):
    """One CUDA graph with its own inputs. Each replay overwrites `result`."""

    def __init__(self, inputs: Mapping[str, torch.Tensor], padding: Mapping[str, float], device: torch.device) -> None:
        self._padding, self._device = padding, device
        self._resources: dict[object, Any] = {}
        self.inputs = {
            name: torch.full(
                padded_shape(tensor, name in padding), padding.get(name, 0), dtype=tensor.dtype, device=device
            )
            for name, tensor in inputs.items()
        }
        self._rows = dict.fromkeys(padding, 0)
        self.fill(inputs)

    def fill(self, inputs: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in inputs.items():
            buffer = self.inputs[name]
            if name in self._padding:
                rows = tensor.shape[0]
                if rows < self._rows[name]:  # nothing of a longer frame may remain
                    buffer[rows : self._rows[name]].fill_(self._padding[name])
                buffer, self._rows[name] = buffer[:rows], rows
            buffer.copy_(tensor)

    def rehearse(self, function: Callable[[Tensors], Any]) -> Any:
        """Run without recording, so that whatever is compiled or allocated on first use is ready."""
        token = recording.set(self._resources)
        try:
            return function(dict(self.inputs))
        finally:
            recording.reset(token)

    def record(self, function: Callable[[Tensors], T], pool: Any, stream: torch.cuda.Stream) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # TensorRT-RTX compiles kernels on other threads, which a global capture would forbid.
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            self.result: T = self.rehearse(function)

    def replay(self, inputs: Mapping[str, torch.Tensor]) -> T:
        self.fill(inputs)
        self._graph.replay()
        return self.result


def padded_shape(tensor: torch.Tensor, is_padded: bool) -> tuple[int, ...]:
    return (bucket_size(tensor.shape[0]), *tensor.shape[1:]) if is_padded else tuple(tensor.shape)


class Replayer(Generic[T]):
    """Replays `function` where a graph for the inputs' shapes exists or is worth recording.

    Entries named in `padding` are padded along axis 0, with that value, to a bucket's size. Other
    shapes are recorded when they come twice in a row, since recording takes far longer than a call.
    `prepare` may inspect a recording after its rehearsal, and veto it.
    """

    def __init__(
        self,
        function: Callable[[Tensors], T],
        device: torch.device,
        padding: Mapping[str, float] | None = None,
        prepare: Callable[[Recording[T]], bool] | None = None,
    ) -> None:
        self._function, self._device, self._padding, self._prepare = function, device, padding or {}, prepare
        self._recordings: dict[Hashable, Recording[T] | None] = {}
        self._previous: Hashable = None
        # The graphs never run at once, so they share their working memory.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    @property
    def graph_count(self) -> int:
        return sum(each is not None for each in self._recordings.values())

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> T | None:
        """The function's result, or None if the caller must run it."""
        key = tuple((name, t.dtype, padded_shape(t, name in self._padding)) for name, t in inputs.items())
        previous, self._previous = self._previous, key
        if key not in self._recordings:
            is_bucket = bool(self._padding) and inputs.keys() <= self._padding.keys()
            if len(self._recordings) >= MOST_GRAPHS or not (is_bucket or key == previous):
                return None
            self._recordings[key] = None  # a failure is not tried again
            self._recordings[key] = self._record(inputs)
        known = self._recordings[key]
        return known.replay(inputs) if known else None

    def _record(self, inputs: Mapping[str, torch.Tensor]) -> Recording[T] | None:
        new: Recording[T] = Recording(inputs, self._padding, self._device)
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                new.rehearse(self._function)
                if self._prepare and not self._prepare(new):
                    return None
                new.record(self._function, self._pool, self._stream)
        finally:
            current.wait_stream(self._stream)
        return new
