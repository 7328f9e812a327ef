"""The few calls of the CUDA driver that take torch's place, in planning and on a vehicle.

NVIDIA's own Python bindings would have to match the driver's CUDA release. These calls are the same in all.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

from stagecast.errors import BackendError

if TYPE_CHECKING:
    import numpy as np


@cache
def driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def call(function: str, *arguments: object) -> None:
    library = driver()
    if not library:
        raise BackendError("this machine has no CUDA driver: libcuda.so.1 does not load.")
    status = getattr(library, function)(*arguments)
    if status != 0:
        name = ctypes.c_char_p()
        library.cuGetErrorName(status, ctypes.byref(name))
        raise BackendError(f"the CUDA driver failed {function}: {name.value.decode() if name.value else status}.")


def use_first_device() -> None:
    """Make its primary context current, which is the one that TensorRT works in."""
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)


class Stream:
    """A stream, with device memory that lives as long as it does. Copies are in order with its work."""

    def __init__(self, handle: int, cleanup: ExitStack) -> None:
        self.handle = handle
        self._cleanup = cleanup

    def allocate(self, size: int) -> int:
        address = ctypes.c_uint64()
        # TensorRT wants an address even for an empty tensor.
        call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(max(size, 1)))
        self._cleanup.callback(_release, "cuMemFree_v2", address)
        return address.value

    def upload(self, array: np.ndarray) -> int:
        """`array` is contiguous."""
        address = self.allocate(array.nbytes)
        if array.nbytes:
            call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), *_place_and_size(array))
        return address

    def download(self, address: int, array: np.ndarray) -> None:
        call("cuStreamSynchronize", ctypes.c_void_p(self.handle))
        if array.nbytes:
            place, size = _place_and_size(array)
            call("cuMemcpyDtoH_v2", place, ctypes.c_uint64(address), size)


@contextmanager
def new_stream() -> Iterator[Stream]:
    handle = ctypes.c_void_p()
    call("cuStreamCreate", ctypes.byref(handle), 0)  # flags 0: it is ordered with the default stream, which copies
    assert handle.value
    with ExitStack() as cleanup:
        cleanup.callback(_release, "cuStreamDestroy_v2", handle)
        yield Stream(handle.value, cleanup)


def _release(function: str, resource: object) -> None:
    """Unchecked: after a kernel's fault every call fails, and only the first error names the cause."""
    getattr(driver(), function)(resource)


def _place_and_size(array: np.ndarray) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
