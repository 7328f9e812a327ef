"""Running small kernels on a second stream, beside the large ones that would otherwise wait for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Branch(Generic[T]):
    """Work on the side stream. Until `wait`, only later branches may read the tensors in `pending`."""

    pending: T
    done: torch.cuda.Event | None = None

    def wait(self) -> T:
        """Make the current stream wait for this branch, and so for all earlier ones."""
        if self.done:
            self.done.wait()
        return self.pending


def start_beside(work: Callable[[], T], device: torch.device) -> Branch[T]:
    """Start `work` on a branch of the CUDA graph that is being recorded. What it reads must live until it is joined.

    Outside a recording the host is the bottleneck, so the work simply runs at once.
    """
    if not _is_recording(device):
        return Branch(work())
    return start_after(torch.cuda.current_stream(device).record_event(), work, device)


def start_after(event: torch.cuda.Event, work: Callable[[], T], device: torch.device) -> Branch[T]:
    """Start `work` on the side stream once `event` is reached, whatever the current stream has queued since."""
    side = _stream_beside(torch.cuda.current_stream(device))
    side.wait_event(event)
    with torch.cuda.stream(side):
        result = work()
    return Branch(result, side.record_event())


def join_branches(device: torch.device) -> None:
    """Make the recording wait for every branch that it has started."""
    if not _is_recording(device):
        return
    main = torch.cuda.current_stream(device)
    side = _stream_beside(main)
    with torch.cuda.stream(side):
        has_branches = _is_recording(device)
    if has_branches:
        main.wait_stream(side)


def _is_recording(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@cache
def _stream_beside(main: torch.cuda.Stream) -> torch.cuda.Stream:
    """One side stream for each main stream, since torch reuses memory only on the stream that first allocated it.

    It has priority, or each of its kernels would wait until a large one has started all its blocks.
    """
    return torch.cuda.Stream(main.device, priority=-1)
