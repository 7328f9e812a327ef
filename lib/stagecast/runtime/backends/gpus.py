"""The machine's CUDA devices, asked of the driver so that planning needs no torch."""

import ctypes
from dataclasses import dataclass
from functools import cache

from stagecast.runtime.backends.cuda_driver import call, driver

_MAJOR, _MINOR = 75, 76  # CUdevice_attribute: the compute capability


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    driver: int  # the CUDA version that the driver implements, as in 13000


@cache
def visible_gpus() -> tuple[Gpu, ...]:
    library = driver()
    if not library or library.cuInit(0) != 0:  # a driver with no device, or none visible
        return ()

    def ask(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        call(function, ctypes.byref(value), *arguments)
        return value.value

    def describe(index: int) -> Gpu:
        device = ask("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        major, minor = (ask("cuDeviceGetAttribute", attribute, device) for attribute in (_MAJOR, _MINOR))
        return Gpu(name.value.decode(), (major, minor), ask("cuDriverGetVersion"))

    return tuple(describe(index) for index in range(ask("cuDeviceGetCount")))


def is_driver_started() -> bool:
    """Whether this process has used CUDA, after which its forks cannot."""
    library = driver()
    return library is not None and library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
