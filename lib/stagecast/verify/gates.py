"""Judging one check's measurements against the configured gates."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from stagecast.model.config import Verification
from stagecast.model.stages import BoxSelection
from stagecast.runtime.records import Plan
from stagecast.verify.tasks.box_matching import agree
from stagecast.verify.measurements import Check, Difference, MetricDrop

SUGGESTED_MARGIN = 1.25
# A difference this large a share of the signal is a fault, and no gate is suggested for it.
SIGNAL_SHARE = 0.5
# The same for boxes, as a multiple of the default gate.
AGREEMENT_FAULT_FACTOR = 4
# With fewer frames a bootstrap says little, and only a drop of this many gates counts.
FEWEST_METRIC_FRAMES, PLAIN_DROP_FACTOR = 8, 10


class Finding(BaseModel):
    """One measured figure against its gate."""

    name: str
    kind: Literal["absolute", "on_average", "mismatch", "flips", "ties", "agreement", "metric"]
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
    is_whole_set: bool = False

    @classmethod
    def of(cls, plan: Plan, settings: Verification, precision: str) -> Gates:
        caveats = plan.caveats | {name: why for graph in plan.graphs.values() for name, why in graph.caveats.items()}
        aliases = {key: output for graph in plan.graphs.values() for output, key in graph.output_fields.items()}
        return cls(settings, precision, plan.box_selection, caveats, aliases)

    def judge(self, check: Check) -> list[Finding]:
        findings = [self._judge_output(name, difference) for name, difference in check.outputs.items()]
        findings += self._judge_boxes(check) if check.detections else []
        findings += [self._judge_metric(check.metric)] if check.metric else []
        if check.metric and self.settings.expected_metric is not None:
            findings.append(self._judge_expected(check.metric, self.settings.expected_metric))
        return findings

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
            if difference.is_float and tolerance.on_average is not None:
                finding.kind, finding.detail = (
                    "on_average",
                    f"the mean difference; the largest is {difference.max_abs:.4g}",
                )
                finding.observed, finding.gate = difference.sum_abs / difference.elements, tolerance.on_average
            elif difference.is_float:
                finding.observed, finding.scale = difference.max_abs, difference.scale
                finding.gate = tolerance.absolute + tolerance.relative * difference.scale
            else:
                finding.observed, finding.gate = difference.unequal / difference.elements, tolerance.mismatch
                finding.detail = f"{difference.unequal:,} of {difference.elements:,} values differ"
            if not difference.is_float and any(re.search("label|class", each) for each in names):
                finding.kind, finding.gate = "flips", self.settings.agreement_for(self.precision).flips
            if difference.is_key:
                finding.kind = "ties"
                finding.gate, finding.detail = (
                    self.settings.agreement_for(self.precision).ties,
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
        gates = self.settings.agreement_for(self.precision)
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

    def _judge_expected(self, metric: MetricDrop, expected: float) -> Finding:
        """A few frames can show a ruined import; only the whole set can show a sound one."""
        found, gate = metric.reference.get(metric.name, 0), self.settings.max_metric_drop
        finding = Finding(
            name=f"expected {metric.name}", kind="metric", status="skipped", observed=expected - found, gate=gate
        )
        finding.detail = f"the reference scores {found:.4f} on {metric.frames} frames, and should score {expected:g}"
        if self.is_whole_set or found < expected / 2:
            finding.status = "held" if expected - found <= gate else "failed"
        else:
            finding.detail += "; the target `evaluate` judges that"
        return finding

    def _judge_metric(self, metric: MetricDrop) -> Finding:
        (low, high), gate = metric.interval, self.settings.max_metric_drop
        before, after = (side.get(metric.name, 0) for side in (metric.reference, metric.test))
        detail = f"{before:.4f} to {after:.4f} on {metric.frames} frames; 95% interval {low:.2g} to {high:.2g}"
        finding = Finding(name=f"{metric.name} drop", kind="metric", status="skipped", observed=metric.drop, gate=gate)
        is_enough = metric.frames >= FEWEST_METRIC_FRAMES
        if metric.drop > PLAIN_DROP_FACTOR * gate or (is_enough and metric.drop > gate and low > 0):
            finding.status = "failed"
        elif before == after == 0:
            detail += "; the reference scores 0, which proves nothing"
        elif is_enough and max(high, metric.drop) <= gate:
            finding.status = "held"
        else:
            detail += "; too few frames to tell"
        finding.detail = detail
        return finding
