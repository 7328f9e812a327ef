"""Judging one check's measurements against the gates."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from stagecast.model.config import QUANTIZED, Tolerance, Verification
from stagecast.runtime.records import Plan
from stagecast.verify.limits import CLASS_FLIPS, FLIPS, RELATIVE_ERROR, SIGNAL_SHARE, STRICT, TIES, holds_labels
from stagecast.verify.measurements import PIPELINE, Check, Difference, Figure, Gate, MetricDrop, Role

SUGGESTED_MARGIN = 1.25
# A task's figure beyond this multiple of its default gate is a fault, and no gate is suggested for it.
FAULT_FACTOR = 4
# With fewer frames, a bootstrap says little about the metric.
FEWEST_METRIC_FRAMES = 8
# A drop in the metric that the bootstrap does not confirm fails only beyond this multiple of its gate.
PLAIN_DROP_FACTOR = 10
Status = Literal["held", "failed", "skipped"]


class Finding(BaseModel):
    """One measured figure against its gate."""

    name: str
    kind: Literal["absolute", "on_average", "mismatch", "flips", "ties", "agreement", "metric"]
    status: Status
    observed: float | None = None
    gate: float | None = None  # None where the difference is held to what rounding does to the reference
    gate_name: str | None = None  # the key of `agreement` that sets the gate
    scale: float | None = None
    detail: str = ""
    can_loosen: bool = False
    share_of_rounding: float | None = None  # as in Difference

    @property
    def share_of_gate(self) -> float | None:
        """1 at the gate. None where that cannot be put as a number."""
        if self.observed is None or self.gate is None:
            return self.share_of_rounding
        if self.gate == 0:
            return 0 if self.observed <= 0 else None
        return self.observed / self.gate

    @property
    def output(self) -> str:
        """The name that config knows it by, without an index or a shape's label."""
        return re.split(r"\[| @ ", self.name)[0]

    @property
    def is_fault(self) -> bool:
        return self.status == "failed" and not self.can_loosen

    def __str__(self) -> str:
        if self.observed is None:
            return f"{self.name}: {self.detail}"
        gate = "" if self.gate is None else f" against a gate of {self.gate:.4g}"
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.name}: {self.observed:.4g}{gate}{detail}"


def _status(holds: bool) -> Status:
    return "held" if holds else "failed"


def _has_raw_predictions(check: Check) -> bool:
    """Whether the check's outputs are the model's predictions, with no task to say when those agree."""
    return check.subject == PIPELINE and not check.has_task


@dataclass(frozen=True)
class Gates:
    """The limits for one variant. `judge` turns a check's measurements into findings."""

    settings: Verification
    precision: str
    caveats: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # a prediction's key, to the graph output behind it
    keys: Collection[str] = ()  # the outputs that identify the entries of unordered ones
    is_whole_set: bool = False

    @classmethod
    def of(cls, plan: Plan, settings: Verification, precision: str) -> Gates:
        graphs = plan.graphs.values()
        caveats = plan.caveats | {name: why for graph in graphs for name, why in graph.caveats.items()}
        aliases = {key: output for graph in graphs for output, key in graph.output_fields.items()}
        keys = [graph.unordered_by for graph in graphs if graph.unordered_by]
        return cls(settings, precision, caveats, aliases, keys)

    def judge(self, check: Check) -> list[Finding]:
        findings = [each for name in check.outputs for each in self._judge_output(name, check)]
        findings += [self._judge_figure(figure) for figure in check.figures]
        if check.metric:
            findings.append(self._judge_metric(check.metric))
        if check.metric and self.settings.expected_metric is not None:
            findings.append(self._judge_expected(check.metric, self.settings.expected_metric))
        return findings

    def _judge_output(self, name: str, check: Check) -> Iterator[Finding]:
        difference = check.outputs[name]
        finding = Finding(name=name, kind="absolute" if difference.is_float else "mismatch", status="skipped")
        names = [finding.output, self.aliases.get(finding.output, finding.output)]
        # No tolerance applies to the export: it must be the model.
        tolerance = None if check.role is Role.EXPORT else self.settings.tolerance_for(self.precision, *names)
        reason = next((self.caveats[each] for each in names if each in self.caveats), None)
        if reason:
            yield finding.model_copy(update={"detail": f"caveat: {reason}"})
        elif difference.fault:
            yield finding.model_copy(update={"status": "failed", "detail": difference.fault})
        elif not difference.elements:
            yield finding.model_copy(update={"detail": "empty in every frame, which proves nothing"})
        elif difference.is_float:
            yield from self._judge_floats(name, difference, tolerance, check)
        else:
            are_labels = any(map(holds_labels, names))
            yield from self._judge_integers(name, difference, tolerance, check, are_labels)

    def _judge_floats(
        self, name: str, difference: Difference, tolerance: Tolerance | None, check: Check
    ) -> Iterator[Finding]:
        is_export = check.role is Role.EXPORT
        # Ties among made-up inputs can move the reference itself by as much as its signal.
        is_rounding = difference.is_rounding and (is_export or difference.relative_error < SIGNAL_SHARE)
        finding = Finding(
            name=name,
            kind="absolute",
            status=_status(is_rounding),
            observed=difference.max_abs,
            scale=difference.scale,
            can_loosen=is_rounding and not is_export,
            share_of_rounding=difference.share_of_rounding,
        )
        if finding.share_of_rounding is not None and not is_export:
            finding.share_of_rounding = max(finding.share_of_rounding, difference.relative_error / SIGNAL_SHARE)
        if tolerance and tolerance.on_average is not None:
            finding.kind = "on_average"
            finding.gate = tolerance.on_average
            finding.observed = difference.sum_abs / difference.elements
        elif tolerance:
            finding.gate = tolerance.absolute + tolerance.relative * difference.scale
        if finding.gate is not None and finding.observed is not None:
            finding.status = _status(finding.observed <= finding.gate)
        finding.detail = _describe_floats(difference, is_fault=finding.is_fault)
        yield finding

        # With no task to judge the predictions, their relative error must be small even where it is rounding.
        if _has_raw_predictions(check) and not tolerance and difference.share_of_range > STRICT[check.precision]:
            detail = "the root mean square difference over the standard deviation, in the worst channel"
            figure = Figure(name=name, gate=RELATIVE_ERROR, observed=difference.relative_error, detail=detail)
            if finding.status == "held":
                yield self._judge_figure(figure)

    def _judge_integers(
        self, name: str, difference: Difference, tolerance: Tolerance | None, check: Check, are_labels: bool
    ) -> Iterator[Finding]:
        share = difference.unequal / difference.elements
        counted = f"{difference.unequal:,} of {difference.elements:,}"
        is_export = check.role is Role.EXPORT
        if name in self.keys and check.subject != PIPELINE and not is_export:
            detail = f"{counted} entries were not selected on both sides"
            yield self._judge_figure(Figure(name=name, gate=TIES, observed=share, detail=detail))
            return
        detail = f"{counted} values differ"
        is_configured = bool(tolerance and tolerance.mismatch is not None)
        if is_configured or is_export or not are_labels:
            finding = Finding(name=name, kind="mismatch", status="failed", observed=share, detail=detail)
            finding.can_loosen = difference.is_rounding and not is_export
            # Without a tolerance, rounding excuses a graph's integers, but not those that are the predictions.
            if tolerance:
                finding.gate = tolerance.mismatch or 0
            elif _has_raw_predictions(check):
                finding.gate = 0
            holds = difference.is_rounding if finding.gate is None else share <= finding.gate
            finding.status = _status(holds)
            if finding.is_fault:
                finding.detail += f", first on {difference.where}: a fault, not rounding"
            yield finding
        if are_labels and not is_export:
            yield self._judge_figure(Figure(name=name, gate=FLIPS, observed=share, detail=detail))
            by_class = Figure(
                name=f"{name} by class",
                gate=CLASS_FLIPS,
                observed=difference.class_flips,
                detail=difference.class_detail,
            )
            yield self._judge_figure(by_class)

    def _judge_figure(self, figure: Figure) -> Finding:
        finding = Finding(name=figure.name, kind="agreement", status="skipped", detail=figure.detail)
        subject = figure.name.partition(".")[0]
        if subject in self.caveats:
            finding.name = subject
            finding.detail = f"caveat: {self.caveats[subject]}"
        elif figure.observed is not None:
            default = self._default(figure.gate)
            gate = self.settings.agreement_for(self.precision).get(figure.gate.name, default)
            finding.observed = figure.observed
            finding.gate = gate
            finding.gate_name = figure.gate.name
            finding.status = _status(figure.observed <= gate)
            finding.can_loosen = figure.observed <= FAULT_FACTOR * default
        return finding

    def _default(self, gate: Gate) -> float:
        return gate.quantized_limit if self.precision in QUANTIZED else gate.limit

    def _judge_expected(self, metric: MetricDrop, expected: float) -> Finding:
        """The reference's score against config's `expected_metric`.

        A few frames are enough to show that weights were imported wrongly. Only the whole set shows that they were not.
        """
        found = metric.reference.get(metric.name, 0)
        gate = self.settings.max_metric_drop
        finding = Finding(
            name=f"expected {metric.name}", kind="metric", status="skipped", observed=expected - found, gate=gate
        )
        finding.detail = f"the reference scores {found:.4f} on {metric.frames} frames, and should score {expected:g}"
        if self.is_whole_set or found < expected / 2:
            finding.status = _status(expected - found <= gate)
        else:
            finding.detail += "; the target `evaluate` judges that"
        return finding

    def _judge_metric(self, metric: MetricDrop) -> Finding:
        gate = self.settings.max_metric_drop
        low, high = metric.interval
        before = metric.reference.get(metric.name, 0)
        after = metric.test.get(metric.name, 0)
        detail = f"{before:.4f} to {after:.4f} on {metric.frames} frames; 95% interval {low:.2g} to {high:.2g}"
        finding = Finding(name=f"{metric.name} drop", kind="metric", status="skipped", observed=metric.drop, gate=gate)
        is_enough = metric.frames >= FEWEST_METRIC_FRAMES
        # The whole set is what the gate is about; a few of its frames only estimate that.
        is_sure = self.is_whole_set or (is_enough and low > 0)
        failing_drop = gate if is_sure else PLAIN_DROP_FACTOR * gate
        if metric.drop > failing_drop:
            finding.status = "failed"
        elif before == after == 0:
            detail += "; the reference scores 0, which proves nothing"
        elif is_enough and max(high, metric.drop) <= gate:
            finding.status = "held"
        else:
            detail += "; too few frames to tell"
        finding.detail = detail
        return finding


def _describe_floats(difference: Difference, is_fault: bool) -> str:
    parts = [f"values reach {difference.scale:.3g}", f"relative error {difference.relative_error:.2g}"]
    if difference.top_agreement is not None:
        parts.append(f"top-1 agreement {difference.top_agreement:.1%}")
    if difference.times_rounding is not None and difference.times_rounding < 1e6:
        parts.append(f"{difference.times_rounding:.3g} times what rounding does to the reference")
    if not is_fault:
        return ", ".join(parts)
    place = f"{difference.share_of_range:.2g} of a range of {difference.spread:.3g} in {difference.where}"
    return f"{', '.join(parts)}: a fault, not rounding. It is {place}"
