"""A box's heading, for the kernels that decode boxes."""

from __future__ import annotations

import math

import triton
import triton.language as tl

PI = tl.constexpr(math.pi)


@triton.jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Start at the nearest axis, and add the sine of the error three times. Each step cubes the error.

    libdevice has an atan2, but Triton's interpreter cannot run it.
    """
    angle = tl.where(
        tl.abs(x) >= tl.abs(y), tl.where(x < 0, tl.where(y < 0, -PI, PI), 0.0), tl.where(y < 0, -PI, PI) / 2
    )
    length = tl.maximum(tl.sqrt(x * x + y * y), 1e-30)
    for _ in tl.static_range(3):
        angle += (y * tl.cos(angle) - x * tl.sin(angle)) / length
    return angle
