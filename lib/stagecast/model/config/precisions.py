"""The precisions that config can name."""

from __future__ import annotations

from typing import Literal, get_args

GraphPrecision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
Precision = Literal[GraphPrecision, "auto"]
PRECISIONS: tuple[str, ...] = get_args(Precision)
AUTO = "auto"
QUANTIZED = ("int8", "fp8", AUTO)


def float_precision(precision: str) -> str:
    """The type of whatever is not quantized."""
    return "fp16" if precision in QUANTIZED else precision
