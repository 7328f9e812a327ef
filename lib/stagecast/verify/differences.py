"""How far one output differs from its reference, gathered frame by frame. It measures; the gates judge."""

from __future__ import annotations

import copy
import math
import re
from collections import Counter
from typing import Any

import numpy as np

from stagecast.runtime.arrays import Array, is_tensor, kind_of, library_of
from stagecast.verify.channels import Axis, Gaps, Variation, choose_axis, likely_axes
from stagecast.verify.limits import holds_labels
from stagecast.verify.measurements import REFERENCE_IS_NAN, Difference
from stagecast.verify.pairing import Pair

# A few steps of float32 at a channel's magnitude, which no two libraries agree on.
LAST_BITS = 4 * 2.0**-23
# The largest of many errors varies more from one rounding to the next than their mean does.
LARGEST_LEEWAY = 2
CONFIDENCE = 3  # standard deviations


class Tally:
    """One output's differences so far."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._result = Difference()
        self._worst_frame = ""
        self._rank = 0
        self._variations: dict[Axis, Variation] = {}
        self._gaps: dict[Axis, Gaps] = {}
        # What rounding does to the reference: each channel's largest and mean change, and the share of integers.
        self._moved: dict[Axis, tuple[np.ndarray, np.ndarray]] = {}
        self._moved_share: float | None = None
        self._classes: Counter[tuple[str, int]] = Counter()  # by "reference", "test", "lost" or "gained", and label
        self._top: Counter[bool] = Counter()  # of scores: by whether both sides' largest channel is the same

    def continued(self) -> Tally:
        """A new tally with no differences, which keeps what this one knows of the output's range and rounding."""
        result = Tally(self._name)
        result._variations = dict(self._variations)
        result._moved = dict(self._moved)
        return result

    @property
    def fault(self) -> str | None:
        return self._result.fault

    def add_fault(self, fault: str, frame: str) -> None:
        self._result.fault = self._result.fault or f"{fault}, on {frame}"

    def add(self, reference: Array, test: Array, frame: str) -> None:
        result = self._result
        result.is_float = kind_of(reference.dtype) == "float"
        size = math.prod(reference.shape)
        result.elements += size
        if not size:
            return
        if not reference.ndim:
            reference, test = reference[None], test[None]
        if result.is_float:
            with np.errstate(invalid="ignore"):  # inf - inf is NaN, which `_finite_gaps` handles
                self._add_floats(*_widened(reference, test), frame)
        else:
            self._add_integers(reference, test, frame)

    def add_rounding(self, moved: Tally) -> None:
        """`moved` compares the reference under one draw of rounding with the reference itself."""
        share = moved._result.unequal / max(moved._result.elements, 1)
        self._moved_share = max(self._moved_share or 0, share)
        for axis, gaps in moved._gaps.items():
            largest, mean = self._moved.get(axis, (gaps.largest, gaps.mean))
            if len(largest) == len(gaps.largest):
                self._moved[axis] = np.maximum(largest, gaps.largest), np.maximum(mean, gaps.mean)

    def difference(self, strict: float, factor: float) -> Difference:
        """A channel whose largest difference is within `strict` of its range needs no explanation.

        Others may differ by `factor` times what rounding moves them.
        """
        result = copy.copy(self._result)
        result.where = self._worst_frame
        if self._gaps:
            self._describe_floats(result, strict, factor)
        elif result.unequal:
            self._describe_integers(result, factor)
        return result

    def _add_floats(self, reference: Array, test: Array, frame: str) -> None:
        xp = library_of(reference)
        gaps = test - reference
        xp.abs(gaps, out=gaps)
        if not xp.isfinite(gaps.max()):
            gaps = self._finite_gaps(reference, test, gaps, frame)
        self._rank = reference.ndim
        is_first = not self._variations
        axes = likely_axes(reference.ndim) if is_first else list(self._variations)
        for axis in axes:
            if not is_first and not self._fits(axis, reference):
                del self._variations[axis]
                self._gaps.pop(axis, None)
            elif axis is None or reference.shape[axis] > 1:
                _join(self._variations, axis, Variation.of(reference, axis))
                _join(self._gaps, axis, Gaps.of(gaps, axis))
        result = self._result
        largest = float(self._gaps[None].largest[0])
        if largest > result.max_abs:
            result.max_abs = largest
            self._worst_frame = frame
        result.sum_abs = float(self._gaps[None].total[0])
        result.scale = float(self._variations[None].magnitude[0])
        if self._holds_scores(reference):
            axis = likely_axes(reference.ndim)[0]
            same = reference.argmax(axis) == test.argmax(axis)
            self._top += Counter({True: int(same.sum()), False: int((~same).sum())})

    def _finite_gaps(self, reference: Array, test: Array, gaps: Array, frame: str) -> Array:
        """The gaps with 0 where they are not finite. Such a value is a fault, unless both sides have it."""
        xp = library_of(reference)
        size = math.prod(reference.shape)
        agree = (reference == test) | (xp.isnan(reference) & xp.isnan(test))
        if xp.isnan(reference).all():
            self.add_fault(REFERENCE_IS_NAN, frame)
        elif broken := int((~agree & ~xp.isfinite(gaps)).sum()):
            self.add_fault(f"{broken:,} of {size:,} values are NaN or infinite on one side only", frame)
        return xp.nan_to_num(gaps, nan=0, posinf=0)

    def _fits(self, axis: Axis, tensor: Array) -> bool:
        """An axis whose size changes holds rows, not channels."""
        return axis is None or (axis < tensor.ndim and tensor.shape[axis] == len(self._variations[axis].low))

    def _holds_scores(self, tensor: Array) -> bool:
        whole = self._variations[None]
        is_named_so = re.search("logit|score|prob|heat", self._name)
        is_a_share = whole.low[0] >= 0 and whole.high[0] <= 1
        has_channels = tensor.ndim > 1 and likely_axes(tensor.ndim)[0] in self._variations
        return has_channels and bool(is_named_so or is_a_share)

    def _add_integers(self, reference: Array, test: Array, frame: str) -> None:
        differs = reference != test
        self._result.unequal += int(differs.sum())
        if differs.any():
            self._worst_frame = self._worst_frame or frame
        if holds_labels(self._name):
            parts = {"reference": reference, "test": test, "lost": reference[differs], "gained": test[differs]}
            for part, labels in parts.items():
                found, counts = library_of(labels).unique(labels, return_counts=True)
                for label, count in zip(found.tolist(), counts.tolist(), strict=True):
                    self._classes[part, int(label)] += count

    def _describe_floats(self, result: Difference, strict: float, factor: float) -> None:
        axis = choose_axis(self._variations, self._rank)
        variation = self._variations[axis]
        gaps = self._gaps[axis]
        floor = LAST_BITS * variation.magnitude
        ranges = variation.range
        shares = _ratio(gaps.largest - floor, ranges)
        worst = int(shares.argmax())
        result.share_of_range = float(shares[worst])
        result.spread = float(ranges[worst])
        result.relative_error = float(_ratio(gaps.root_mean_square - floor, variation.deviation).max())
        if self._top:
            result.top_agreement = self._top[True] / self._top.total()

        result.is_rounding = result.share_of_range <= strict
        if result.is_rounding:
            result.share_of_rounding = result.share_of_range / strict if strict else 0
        elif axis in self._moved:
            largest, mean = (variation.at_least_typical(moved) for moved in self._moved[axis])
            times_largest = _ratio(gaps.largest - floor, largest) / LARGEST_LEEWAY
            times_mean = _ratio(gaps.mean - floor, mean)
            times = np.maximum(times_largest, times_mean)
            times[shares <= strict] = 0
            result.times_rounding = float(times.max())
            result.is_rounding = result.times_rounding <= factor
            result.share_of_rounding = result.times_rounding / factor
        if axis is not None and result.max_abs:
            result.where = f"channel {worst} of axis {axis}, {result.where}"

    def _describe_integers(self, result: Difference, factor: float) -> None:
        moved = self._moved_share
        if moved is not None:
            result.times_rounding = float(_ratio(np.array(result.unequal / result.elements), np.array(moved)))
        result.is_rounding = result.times_rounding is not None and result.times_rounding <= factor
        for (part, label), changed in self._classes.items():
            if part in ("lost", "gained"):
                total = self._classes["reference" if part == "lost" else "test", label]
                share = _least_share(changed, total)
                if share > result.class_flips:
                    result.class_flips = share
                    result.class_detail = f"class {label} {part} {changed:,} of {total:,}"


def _join(totals: dict[Axis, Any], axis: Axis, part: Any) -> None:
    totals[axis] = totals[axis].joined(part) if axis in totals else part


def _ratio(excess: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """`excess / unit`, not below 0. It is kept finite, since it is stored as JSON."""
    return (excess.clip(0) / unit.clip(1e-60)).clip(max=1e30)


def _least_share(changed: int, total: int) -> float:
    """Wilson's lower bound, so that one flip in a class of two is no alarm."""
    square = CONFIDENCE**2
    doubt = CONFIDENCE * np.sqrt(changed * (total - changed) / total + square / 4)
    return float((changed + square / 2 - doubt) / (total + square))


def _widened(reference: Array, test: Array) -> Pair:
    """In at least float32. NumPy gets float64, since it sums along most axes one value at a time and loses digits."""
    if not is_tensor(reference):
        return reference.astype(float), test.astype(float)
    torch = library_of(reference)
    dtype = torch.promote_types(reference.dtype, torch.float32)
    return reference.to(dtype), test.to(dtype)
