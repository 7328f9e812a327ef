"""Recording a function of tensors as CUDA graphs, one for each set of input shapes."""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch

from stagecast.runtime.backends.branches import join_branches
from stagecast.runtime.transfer import copy_in

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]

SMALLEST_BUCKET = 4096
MOST_GRAPHS = 24

# Set while a function is rehearsed and recorded. A runner keeps here what must belong to that one
# graph and live as long as it does, such as a TensorRT execution context.
recording: ContextVar[dict[object, Any] | None] = ContextVar("recording", default=None)
# cuBLAS keeps 32 MiB for each stream that it has ever run on, so streams pass from one owner to the next.
_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def bucket_size(rows: int) -> int:
    """The next of 4096, 6144, 8192, 12288, ...: at most a third of a bucket is padding."""
    power = max(1 << (rows - 1).bit_length(), SMALLEST_BUCKET)
    between = power * 3 // 4
    return between if power > SMALLEST_BUCKET and rows <= between else power


def buckets_between(fewest: int, most: int) -> list[int]:
    sizes = [bucket_size(fewest)]
    while sizes[-1] < most:
        sizes.append(bucket_size(sizes[-1] + 1))
    return sizes


class GraphPool:
    """The working memory of graphs that never run at once, and the stream on which they are recorded."""

    def __init__(self, device: torch.device) -> None:
        idle = _idle_streams[device]
        self.stream = idle.pop() if idle else torch.cuda.Stream(device)
        weakref.finalize(self, idle.append, self.stream)
        self._handle = torch.cuda.graph_pool_handle()
        self._first: torch.cuda.CUDAGraph | None = None

    def record(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Unlike torch.cuda.graph, this neither waits for the device nor empties torch's cache."""
        graph = torch.cuda.CUDAGraph()
        with _no_collection(), torch.cuda.stream(self.stream):
            # TensorRT-RTX compiles kernels on other threads, which a global capture would forbid.
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                work()
            finally:
                join_branches(self.stream.device)  # CUDA refuses a graph with a branch that never joins
                graph.capture_end()
        self._first = self._first or graph  # torch cannot use a pool again once its last graph is gone
        return graph


class PaddedBuffer:
    """A graph's input with room for more rows than a frame has. The rows past the frame's own hold `padding`."""

    def __init__(self, tensor: torch.Tensor, padding: float) -> None:
        self._tensor = tensor.fill_(padding)
        self._padding = padding
        self._filled_rows = 0

    def fill(self, frame: torch.Tensor) -> None:
        rows = frame.shape[0]
        if rows < self._filled_rows:  # nothing of a longer frame may remain
            self._tensor[rows : self._filled_rows].fill_(self._padding)
        self._filled_rows = rows
        copy_in(self._tensor[:rows], frame)


class Recording(Generic[T]):
    """One CUDA graph with its own inputs. Each replay overwrites `result`."""

    def __init__(self, inputs: Mapping[str, torch.Tensor], padding: Mapping[str, float], device: torch.device) -> None:
        self._device = device
        self._resources: dict[object, Any] = {}
        self.inputs = {
            name: torch.empty(padded_shape(tensor, name in padding), dtype=tensor.dtype, device=device)
            for name, tensor in inputs.items()
        }
        self._padded = {name: PaddedBuffer(self.inputs[name], padding[name]) for name in inputs if name in padding}
        self.fill(inputs)

    def holds(self, inputs: Mapping[str, torch.Tensor]) -> bool:
        """Whether these inputs, all of which are padded, fit into the graph's."""
        return inputs.keys() == self.inputs.keys() and all(
            (tensor.dtype, tensor.shape[1:]) == (self.inputs[name].dtype, self.inputs[name].shape[1:])
            and len(tensor) <= len(self.inputs[name])
            for name, tensor in inputs.items()
        )

    def fill(self, inputs: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in inputs.items():
            if name in self._padded:
                self._padded[name].fill(tensor)
            else:
                copy_in(self.inputs[name], tensor)

    def rehearse(self, function: Callable[[Tensors], Any]) -> Any:
        """Run without recording, so that whatever is compiled or allocated on first use is ready."""
        token = recording.set(self._resources)
        try:
            return function(dict(self.inputs))
        finally:
            recording.reset(token)

    def record(self, function: Callable[[Tensors], T], pool: GraphPool) -> None:
        def keep_result() -> None:
            self.result: T = self.rehearse(function)

        # The rehearsal's memory is of no use to the pool, so it goes back first.
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        self._graph = pool.record(keep_result)

    def replay(self, inputs: Mapping[str, torch.Tensor]) -> T:
        self.fill(inputs)
        self._graph.replay()
        return self.result


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector could free somebody's engine or graph, and freeing device memory breaks a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def padded_shape(tensor: torch.Tensor, is_padded: bool) -> tuple[int, ...]:
    return (bucket_size(tensor.shape[0]), *tensor.shape[1:]) if is_padded else tuple(tensor.shape)


class Replayer(Generic[T]):
    """Replays `function` where a graph for the inputs' shapes exists or is worth recording.

    Entries named in `padding` are padded along axis 0, with that value, to a bucket's size. Other
    shapes are recorded when they come twice in a row, since recording takes far longer than a call.
    `prepare` may inspect a recording after its rehearsal, and veto it.

    The function comes with each call and must always be the same. Keeping it would tie the replayer and its
    owner in a cycle, which leaves their device memory to the garbage collector.
    """

    def __init__(self, device: torch.device, padding: Mapping[str, float] | None = None) -> None:
        self._device = device
        self._padding = padding or {}
        self._recordings: dict[Hashable, Recording[T] | None] = {}
        self._previous: Hashable = None
        self.pads_further = False  # whether a bucket with no graph uses a larger bucket's, instead of recording one
        self._pool = GraphPool(device)

    @property
    def graph_count(self) -> int:
        return sum(each is not None for each in self._recordings.values())

    def __call__(
        self,
        function: Callable[[Tensors], T],
        inputs: Mapping[str, torch.Tensor],
        prepare: Callable[[Recording[T]], bool] | None = None,
    ) -> T | None:
        """The function's result, or None if the caller must run it."""
        key = tuple((name, t.dtype, padded_shape(t, name in self._padding)) for name, t in inputs.items())
        previous = self._previous
        self._previous = key
        if key not in self._recordings:
            is_bucket = bool(self._padding) and inputs.keys() <= self._padding.keys()
            if is_bucket and self.pads_further:
                larger = self._smallest_holding(inputs)
                if larger:
                    return larger.replay(inputs)
            if len(self._recordings) >= MOST_GRAPHS or not (is_bucket or key == previous):
                return None
            self._recordings[key] = None  # a failure is not tried again
            self._recordings[key] = self._record(function, inputs, prepare)
        known = self._recordings[key]
        return known.replay(inputs) if known else None

    def _smallest_holding(self, inputs: Mapping[str, torch.Tensor]) -> Recording[T] | None:
        holding = [each for each in self._recordings.values() if each and each.holds(inputs)]
        return min(holding, key=lambda each: sum(map(len, each.inputs.values())), default=None)

    def _record(
        self,
        function: Callable[[Tensors], T],
        inputs: Mapping[str, torch.Tensor],
        prepare: Callable[[Recording[T]], bool] | None,
    ) -> Recording[T] | None:
        new: Recording[T] = Recording(inputs, self._padding, self._device)
        current = torch.cuda.current_stream(self._device)
        self._pool.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._pool.stream):
                new.rehearse(function)
                if prepare and not prepare(new):
                    return None
                new.record(function, self._pool)
        finally:
            current.wait_stream(self._pool.stream)
        return new
