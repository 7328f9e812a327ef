"""Config to paste, for the gates that failed by no more than rounding explains."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping

from stagecast.model.config import QUANTIZED
from stagecast.verify.gates import SUGGESTED_MARGIN, Finding


def suggest_yaml(by_precision: Mapping[str, list[Finding]], also_held: bool = False) -> str | None:
    """Config that would let the failed findings hold, unless one of them is a fault.

    With `also_held`, every output gets a tolerance, from the largest difference seen.
    """
    sections: dict[tuple[str, ...], dict[str, tuple[float, str]]] = defaultdict(dict)
    for precision, findings in by_precision.items():
        if any(each.is_fault for each in findings) and not also_held:
            continue
        for each in findings:
            is_wanted = each.status == "failed" or (also_held and each.kind == "absolute")
            if not (is_wanted and each.observed and each.can_loosen):
                continue
            if each.gate_name:
                section = sections["quantized_agreement" if precision in QUANTIZED else "agreement",]
            else:
                section = sections["tolerance", precision]
            key = _yaml_key(each.gate_name or each.output)
            section[key] = max(section.get(key, (0, "")), (each.observed, each.kind))

    lines: list[str] = []
    for path, section in sorted(sections.items(), reverse=True):
        lines += [line for depth, name in enumerate(path, start=1) if (line := f"{'  ' * depth}{name}:") not in lines]
        for key, (observed, kind) in section.items():
            gate = _rounded_up(observed * SUGGESTED_MARGIN)
            value = f"{{{kind}: {gate}}}" if kind in ("on_average", "mismatch") else gate
            lines.append(f"{'  ' * (len(path) + 1)}{key}: {value}  # observed {observed:.4g}")
    return "\n".join(["verification:", *lines]) if lines else None


def _rounded_up(value: float) -> str:
    step = 10.0 ** (math.floor(math.log10(value)) - 3)
    return f"{math.ceil(value / step) * step:.4g}"


def _yaml_key(name: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_][\w.]*", name) and name.lower() not in (
        "on",
        "off",
        "no",
        "yes",
        "true",
        "false",
        "null",
    )
    return name if is_plain else json.dumps(name)
