"""The default gates. docs/verification.md gives the reason for each."""

import re

from stagecast.model.stages import Backend
from stagecast.verify.measurements import Check, Gate, Role

# The largest difference in a channel, as a share of that channel's range, that needs no explanation.
STRICT = {"fp32": 1e-4, "tf32": 1e-4, "fp16": 0.003, "bf16": 0.01, "int8": 0.03, "fp8": 0.03}
# How many times the reference's own movement under rounding a difference may be, and still be called rounding.
ROUNDING_FACTORS = {"fp32": 6, "tf32": 6, "fp16": 6, "bf16": 6, "int8": 3, "fp8": 3}
HALF_ENGINE_FACTOR = 10  # an engine may also sum in half precision
HALF_CPU_FACTOR = 3  # ONNX Runtime and the range probe round no more than the simulation does
# A relative error this large is never called rounding.
SIGNAL_SHARE = 0.75

RELATIVE_ERROR = Gate(name="relative_error", limit=0.05, quantized_limit=0.15)
FLIPS = Gate(name="flips", limit=0.005, quantized_limit=0.02)
CLASS_FLIPS = Gate(name="class_flips", limit=0.1, quantized_limit=0.25)
TIES = Gate(name="ties", limit=0.2, quantized_limit=0.3)
GENERAL_GATES = (RELATIVE_ERROR, FLIPS, CLASS_FLIPS, TIES)


def coarsest(precisions: list[str]) -> str:
    return max(precisions, key=list(STRICT).index)


def holds_labels(name: str) -> bool:
    return bool(re.search("label|class", name))


def rounding_factor(check: Check) -> float:
    is_half = check.precision in ("fp16", "bf16")
    if is_half and check.test.startswith(Backend.TENSORRT):
        return HALF_ENGINE_FACTOR
    if is_half and (check.role is Role.PROBE or check.test == f"{Backend.ONNX}/cpu"):
        return HALF_CPU_FACTOR
    return ROUNDING_FACTORS[check.precision]
