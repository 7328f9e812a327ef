"""Choosing the layers to quantize: the most speed that the gates allow, in few trials, since each trial is slow.

A *mix* is a list of quantized layers. A layer's *sensitivity* is the error in the outputs when it alone is quantized.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

L = TypeVar("L", bound=Hashable)
SECOND_CHANCES = 4  # how many of the layers that were cut off are tried again, one at a time


def fastest_mix(
    sensitivity: Mapping[L, float], gain: Mapping[L, float], holds: Callable[[Sequence[L]], bool]
) -> list[L]:
    """`gain` is how much speed quantizing each layer buys. `holds` tries a mix, and says whether the gates pass."""
    # The cheapest error for its gain comes first. Independent rounding errors add as squares.
    ranked = sorted(sensitivity, key=lambda layer: sensitivity[layer] ** 2 / max(gain[layer], 1e-12))
    if not ranked or holds(ranked):
        return ranked

    # Drop the layers that fail a gate alone. One with a large gain would rank early, and block all after it.
    for worst in sorted(sensitivity, key=sensitivity.__getitem__, reverse=True):
        if holds([worst]):
            break
        ranked.remove(worst)
    dropped_any = len(ranked) < len(sensitivity)
    if not ranked or (dropped_any and holds(ranked)):
        return ranked

    # Bisect for the longest start of the ranking that holds.
    count = bisect_left(range(1, len(ranked)), True, key=lambda length: not holds(ranked[:length]))
    mix = ranked[:count]
    untried = sorted(ranked[count + 1 :], key=sensitivity.__getitem__)
    for layer in untried[:SECOND_CHANCES]:
        if holds([*mix, layer]):
            mix.append(layer)
    return mix


def retreat(mix: Sequence[L], sensitivity: Mapping[L, float], holds: Callable[[Sequence[L]], bool]) -> list[L]:
    """Drop the most sensitive layers, twice as many each time, until the mix holds or is empty."""
    kept = sorted(mix, key=sensitivity.__getitem__)
    to_drop = 1
    while kept and not holds(kept):
        kept = kept[:-to_drop]
        to_drop *= 2
    return kept
