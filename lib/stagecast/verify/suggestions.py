"""Config to paste, for the gates that failed by no more than rounding explains."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping

from stagecast.model.config import QUANTIZED
from stagecast.verify.gates import SUGGESTED_MARGIN, Finding

_YAML_KEYWORDS = ("on", "off", "no", "yes", "true", "false", "null")
# By the path of a section under `verification`, and a key in it: the largest figure observed, and its finding's kind.
_Sections = dict[tuple[str, ...], dict[str, tuple[float, str]]]


def suggest_yaml(by_precision: Mapping[str, list[Finding]], also_held: bool = False) -> str | None:
    """Config that would let the failed findings hold, unless one of them is a fault.

    With `also_held`, every output gets a tolerance, from the largest difference seen.
    """
    sections: _Sections = defaultdict(dict)
    for precision, findings in by_precision.items():
        if any(each.is_fault for each in findings) and not also_held:
            continue
        for each in findings:
            is_wanted = each.status == "failed" or (also_held and each.kind == "absolute")
            if not (is_wanted and each.observed and each.can_loosen):
                continue
            if each.gate_name:
                name = "quantized_agreement" if precision in QUANTIZED else "agreement"
                section = sections[(name,)]
            else:
                section = sections["tolerance", precision]
            key = _yaml_key(each.gate_name or each.output)
            section[key] = max(section.get(key, (0, "")), (each.observed, each.kind))
    return _as_yaml(sections) if sections else None


def _as_yaml(sections: _Sections) -> str:
    lines = ["verification:"]
    for path, section in sorted(sections.items(), reverse=True):
        for depth, name in enumerate(path, start=1):
            heading = f"{'  ' * depth}{name}:"
            if heading not in lines:  # the precisions share `tolerance:`
                lines.append(heading)
        indent = "  " * (len(path) + 1)
        for key, (observed, kind) in section.items():
            gate = _rounded_up(observed * SUGGESTED_MARGIN)
            value = f"{{{kind}: {gate}}}" if kind in ("on_average", "mismatch") else gate
            lines.append(f"{indent}{key}: {value}  # observed {observed:.4g}")
    return "\n".join(lines)


def _rounded_up(value: float) -> str:
    """To four significant digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 3)
    return f"{math.ceil(value / step) * step:.4g}"


def _yaml_key(name: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_][\w.]*", name) and name.lower() not in _YAML_KEYWORDS
    return name if is_plain else json.dumps(name)
