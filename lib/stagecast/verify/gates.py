"""Judging one check's measurements against the configured gates."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from stagecast.config.schema import Verification
from stagecast.stages import BoxSelection
from stagecast.verify.agreement import agree
from stagecast.verify.measurements import Check, Difference

SUGGESTED_MARGIN = 1.25
# A difference this large a share of the signal is a fault, and no gate is suggested for it.
SIGNAL_SHARE = 0.5
# The same for boxes, as a multiple of the default gate.
AGREEMENT_FAULT_FACTOR = 4


class Finding(BaseModel):
    """One measured figure against its gate."""

    name: str
    kind: Literal["absolute", "mismatch", "agreement", "metric"]
    status: Literal["held", "failed", "skipped"]
    observed: float | None = None
    gate: float | None = None
    scale: float | None = None
    detail: str = ""
    can_loosen: bool = False

    @property
    def output(self) -> str:
        """The name that config knows it by, without an index or a shape's label."""
        return re.split(r"\[| @ ", self.name)[0]

    def __str__(self) -> str:
        if self.observed is None:
            return f"{self.name}: {self.detail}"
        return f"{self.name}: {self.observed:.4g} against a gate of {self.gate:.4g}" + f" ({self.detail})" * bool(
            self.detail
        )


@dataclass(frozen=True)
class Gates:
    settings: Verification
    precision: str
    selection: BoxSelection
    caveats: Mapping[str, str]
    aliases: Mapping[str, str]  # a prediction's key, to the graph output that it came from

    def judge(self, check: Check) -> list[Finding]:
        findings = [self._judge_output(name, difference) for name, difference in check.outputs.items()]
        return findings + (self._judge_boxes(check) if check.detections else [])

    def _judge_output(self, name: str, difference: Difference) -> Finding:
        finding = Finding(name=name, kind="absolute" if difference.is_float else "mismatch", status="skipped")
        names = [finding.output, self.aliases.get(finding.output, finding.output)]
        if reason := next((self.caveats[each] for each in names if each in self.caveats), None):
            finding.detail = f"caveat: {reason}"
        elif difference.fault:
            finding.status, finding.detail = "failed", difference.fault
        elif not difference.elements:
            finding.detail = "empty in every frame, which proves nothing"
        else:
            tolerance = self.settings.tolerance_for(self.precision, *names)
            if difference.is_float:
                finding.observed, finding.scale = difference.max_abs, difference.scale
                finding.gate = tolerance.absolute + tolerance.relative * difference.scale
            else:
                finding.observed, finding.gate = difference.unequal / difference.elements, tolerance.mismatch
                finding.detail = f"{difference.unequal:,} of {difference.elements:,} values differ"
            if difference.is_key:
                finding.gate, finding.detail = (
                    self.settings.agreement.ties,
                    f"{difference.unequal:,} of {difference.elements:,} entries were not selected on both sides",
                )
            assert finding.gate is not None
            finding.status = "held" if finding.observed <= finding.gate else "failed"
            finding.can_loosen = finding.observed < SIGNAL_SHARE * (difference.scale if difference.is_float else 0.2)
            if finding.status == "failed" and not finding.can_loosen:
                finding.detail = f"{finding.detail or 'as large as the signal'}: a fault, not rounding"
        return finding

    def _judge_boxes(self, check: Check) -> list[Finding]:
        result = agree(check.detections, self.selection)
        if "boxes" in self.caveats:
            return [
                Finding(
                    name="boxes",
                    kind="agreement",
                    status="skipped",
                    detail=f"caveat: {self.caveats['boxes']}",
                )
            ]
        if not any(side.scores for pair in check.detections for side in pair):
            detail = "neither side found a box, which proves nothing"
            return [Finding(name="boxes", kind="agreement", status="skipped", detail=detail)]
        gates = self.settings.agreement
        findings = []
        for name, observed in (result.shares() | result.shifts).items():
            gate, default = getattr(gates, name), type(gates).model_fields[name].default
            counted = f"{getattr(result, name)} for {result.reference} boxes" if name not in result.shifts else ""
            findings.append(
                Finding(
                    name=f"boxes.{name}",
                    kind="agreement",
                    status="held" if observed <= gate else "failed",
                    observed=observed,
                    gate=gate,
                    detail=counted,
                    can_loosen=observed <= min(default * AGREEMENT_FAULT_FACTOR, 1 / SUGGESTED_MARGIN - 0.01),
                )
            )
        return findings


def suggest_yaml(findings: list[Finding], precision: str) -> str | None:
    """Config that would let the failed findings hold, except those that no rounding explains."""
    worst: dict[tuple[str, str], float] = {}
    faulty = {finding.output for finding in findings if finding.status == "failed" and not finding.can_loosen}
    for finding in findings:
        if finding.status == "failed" and finding.output not in faulty and finding.observed is not None:
            key = (finding.kind, finding.output)
            worst[key] = max(worst.get(key, 0), finding.observed)
    tolerances, agreement = [], []
    for (kind, name), observed in worst.items():
        gate, comment = _rounded_up(observed * SUGGESTED_MARGIN), f"  # observed {observed:.4g}"
        if kind == "agreement":
            agreement.append(f"    {name.removeprefix('boxes.')}: {gate}{comment}")
        else:
            value = f"{{mismatch: {gate}}}" if kind == "mismatch" else gate
            tolerances.append(f"      {_yaml_key(name)}: {value}{comment}")
    lines = ["  tolerance:", f"    {precision}:", *tolerances] if tolerances else []
    lines += ["  agreement:", *agreement] if agreement else []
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
