"""Bringing inputs to the device, and results to the host."""

import copy
import time
from typing import Any

import torch

from stagecast.model.trees import tree_flatten, tree_unflatten

SMALLEST_STAGED_BYTES = 1 << 20
STALLED_BYTES_PER_SECOND = 3e9  # a third of what one core copies
PAUSE_SECONDS = 2


class _Staging:
    """Copying to pinned memory on all of torch's threads, where the driver would use one core.

    On a busy host those threads wait many milliseconds for each other. So after two slow copies in a row, the driver
    does the copying for a while.
    """

    def __init__(self) -> None:
        self._largest = 0
        self._was_slow = False
        self._paused_until = 0.0

    def __call__(self, source: torch.Tensor) -> torch.Tensor:
        """A pinned copy of `source`; or `source` itself, where the driver is to copy it."""
        is_worthwhile = source.nbytes >= SMALLEST_STAGED_BYTES and torch.get_num_threads() > 1
        if not is_worthwhile or time.perf_counter() < self._paused_until or source.is_pinned():
            return source
        # Pinning takes milliseconds. Always asking for the same size lets torch reuse a block that it has pinned.
        self._largest = max(self._largest, source.nbytes)
        block = torch.empty(self._largest, dtype=torch.uint8, pin_memory=True)
        pinned = block[: source.nbytes].view(source.dtype).view(source.shape)

        start = time.perf_counter()
        pinned.copy_(source)
        end = time.perf_counter()
        is_slow = end - start > source.nbytes / STALLED_BYTES_PER_SECOND
        if is_slow and self._was_slow:
            self._paused_until = end + PAUSE_SECONDS
        self._was_slow = is_slow
        return pinned


_staged = _Staging()


def copy_in(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target.copy_(source)`. Pinned memory is read later, so it must not change until the stream is done."""
    if target.is_cuda and source.is_cpu:
        source = _staged(source)
    target.copy_(source, non_blocking=target.is_cuda)


def copy_on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(tensor, device=device)
    copy_in(result, tensor)
    return result


def to_host(results: Any, device: torch.device) -> Any:
    """A copy of a nest of tensors that no later frame can change.

    Tensors on the GPU travel as one block, since each transfer costs more than its bytes do. All the
    Python work is queued before the one wait, while the device is still busy.
    """
    leaves, structure = tree_flatten(results)
    on_gpu = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.is_cuda]
    # Other leaves are copied too, since a tensor on the host or an object of the model's may be a reused buffer.
    copies = [leaf if place in on_gpu else _fresh(leaf) for place, leaf in enumerate(leaves)]
    if on_gpu:
        # With the widest types first, every part starts at a multiple of its element's size, as `view` needs.
        on_gpu.sort(key=lambda place: -leaves[place].element_size())
        parts = [_as_bytes(leaves[place]) for place in on_gpu]
        block = torch.cat(parts).to("cpu", non_blocking=True)
        for place, part in zip(on_gpu, block.split([len(part) for part in parts]), strict=True):
            copies[place] = part.view(leaves[place].dtype).view(leaves[place].shape)
    copied = tree_unflatten(copies, structure)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return copied


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A contiguous tensor of one element or none may have any stride, which a change of type refuses.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _fresh(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
