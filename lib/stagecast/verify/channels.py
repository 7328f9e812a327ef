"""A float output's statistics channel by channel, so that no gate depends on units.

The frames are not kept, only running sums. A model does not declare which axis holds the channels, so the sums are
kept for each likely axis, and one is chosen at the end.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from stagecast.runtime.arrays import Array, library_of, to_numpy

FEW_VALUES = 32  # with fewer, a channel's own variation is a poor estimate
MANY_CHANNELS = 16  # with as many, they are features or classes, and so are alike
CLIPPED_SHARE = 0.9
RANGE_IN_DEVIATIONS = 6
Axis = int | None  # None takes the whole tensor for one channel


def likely_axes(rank: int) -> list[Axis]:
    """The axes that may hold a tensor's channels, the most usual first."""
    by_rank: dict[int, list[Axis]] = {0: [], 1: [], 2: [1, 0], 3: [2, 1, 0]}
    return [*by_rank.get(rank, [1, rank - 1]), None]


def _other_axes(values: Array, axis: Axis) -> tuple[int, ...]:
    return tuple(each for each in range(values.ndim) if each != axis)


def _by_channel(values: Array) -> np.ndarray:
    return to_numpy(values, float).reshape(-1)


def _sum_of_squares(values: Array, axes: tuple[int, ...]) -> np.ndarray:
    xp = library_of(values)
    if xp is np:
        return _by_channel(np.square(values).sum(axes))
    return _by_channel(xp.linalg.vector_norm(values, dim=axes)) ** 2  # it needs no copy of the values


@dataclass(frozen=True)
class Gaps:
    """The absolute differences in each channel."""

    count: int
    largest: np.ndarray
    total: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, gaps: Array, axis: Axis) -> Gaps:
        others = _other_axes(gaps, axis)
        largest = _by_channel(library_of(gaps).amax(gaps, others))
        total = _by_channel(gaps.sum(others))
        return cls(math.prod(gaps.shape) // len(largest), largest, total, _sum_of_squares(gaps, others))

    def joined(self, other: Gaps) -> Gaps:
        largest = np.maximum(self.largest, other.largest)
        return Gaps(self.count + other.count, largest, self.total + other.total, self.squares + other.squares)

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.count

    @property
    def root_mean_square(self) -> np.ndarray:
        return np.sqrt(self.squares / self.count)


@dataclass(frozen=True)
class Variation:
    """How the reference varies in each channel."""

    count: int
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray  # the sum of the squared distances from the mean
    at_low: np.ndarray  # how many values were their frame's lowest, as a ReLU leaves them

    @classmethod
    def of(cls, values: Array, axis: Axis) -> Variation:
        """Values that are not finite, such as a mask's, count as their channel's lowest."""
        xp = library_of(values)
        others = _other_axes(values, axis)
        low = xp.amin(values, others, keepdims=True)
        if not (xp.isfinite(low).all() and xp.isfinite(values.max())):
            finite = xp.isfinite(values)
            lowest_finite = xp.amin(xp.where(finite, values, math.inf), others, keepdims=True)
            low = xp.nan_to_num(lowest_finite, posinf=0)
            values = xp.where(finite, values, low)
        # The sums are taken from the lowest value, so that a large offset does not use up their digits.
        raised = values - low
        above = Gaps.of(raised, axis)
        lowest = _by_channel(low)
        scatter = (above.squares - above.total * above.mean).clip(0)
        at_low = above.count - _by_channel(xp.sign(raised, out=raised).sum(others))
        return cls(above.count, lowest, lowest + above.largest, lowest + above.mean, scatter, at_low)

    def joined(self, other: Variation) -> Variation:
        count = self.count + other.count
        step = other.mean - self.mean
        return Variation(
            count,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.mean + step * other.count / count,
            self.scatter + other.scatter + step**2 * self.count * other.count / count,
            self.at_low + other.at_low,
        )

    @property
    def magnitude(self) -> np.ndarray:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def range(self) -> np.ndarray:
        return np.maximum(self.high - self.low, self._borrowed_range())

    @property
    def deviation(self) -> np.ndarray:
        return np.maximum(np.sqrt(self.scatter / self.count), self._borrowed_range() / RANGE_IN_DEVIATIONS)

    def at_least_typical(self, moved: np.ndarray) -> np.ndarray:
        """`moved` is how far rounding moved each channel. Raise it to the median where chance left it smaller."""
        if self.count < FEW_VALUES and len(moved) >= MANY_CHANNELS:
            return np.maximum(moved, np.median(moved))
        ranges = self.range
        return np.maximum(moved, np.median(moved / ranges.clip(1e-60)) * ranges)

    def _borrowed_range(self) -> np.ndarray:
        """A lower limit for each channel's range, taken from the others where the frames show too little of it."""
        own = self.high - self.low
        has_many_channels = len(self.low) >= MANY_CHANNELS
        varies = own > 0
        if not varies.any():
            return np.full_like(own, _spacing(self.mean) or self.magnitude.max())
        if self.count < FEW_VALUES:
            lower_quartile = np.quantile(own[varies], 0.25)
            spacing = _spacing(self.mean) if has_many_channels else 0
            return np.full_like(own, max(lower_quartile, spacing))
        if not has_many_channels:
            return np.where(varies, 0, own[varies].min())
        is_clipped = (self.at_low >= CLIPPED_SHARE * self.count) | ~varies
        return np.where(is_clipped, np.median(own[varies]), 0)


def _spacing(means: np.ndarray) -> float:
    """The range of the channels' means, judged by the quarter that lie closest together."""
    if len(means) <= 1:
        return 0.0
    ranked = np.sort(means)
    quarter = max(len(means) // 4, 1)
    narrowest = (ranked[quarter:] - ranked[:-quarter]).min()
    return float(narrowest * len(means) / quarter)


def choose_axis(variations: dict[Axis, Variation], rank: int) -> Axis:
    """The usual axis, unless another has enough values and sets the scales much better apart."""

    def typical_deviation(axis: Axis) -> float:
        """The geometric mean of the standard deviations of the channels that vary."""
        scatter = variations[axis].scatter
        variances = scatter[scatter > 0] / variations[axis].count
        return float(np.exp(np.log(variances).mean() / 2)) if len(variances) else np.inf

    candidates = [axis for axis, each in variations.items() if len(each.low) > 1]
    if not candidates:
        return None
    # In a batch with one channel, as in [1, anchors, 1] or [masks, 1, height, width], a long axis holds positions.
    is_one_channel = rank > 2 and likely_axes(rank)[0] not in candidates
    if is_one_channel and len(variations[candidates[0]].low) >= MANY_CHANNELS:
        candidates.insert(0, None)
    chosen, *others = candidates
    for axis in others:
        if variations[axis].count >= FEW_VALUES and 2 * typical_deviation(axis) < typical_deviation(chosen):
            chosen = axis
    return chosen
