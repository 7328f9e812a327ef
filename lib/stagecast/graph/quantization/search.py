"""The largest gain in speed that the gates allow, in few trials, since each trial runs the model on many frames."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

L = TypeVar("L", bound=Hashable)
SECOND_CHANCES = 4


def fastest_mix(harm: Mapping[L, float], gain: Mapping[L, float], holds: Callable[[Sequence[L]], bool]) -> list[L]:
    """The layers to quantize, from the least harmful for its gain to the most."""
    # Independent rounding errors add as squares.
    ranked = sorted(harm, key=lambda layer: harm[layer] ** 2 / max(gain[layer], 1e-12))
    if not ranked or holds(ranked):
        return ranked
    # A layer that breaks a gate alone would, if it is large, stand in front of many that fit.
    for worst in sorted(harm, key=harm.__getitem__, reverse=True):
        if holds([worst]):
            break
        ranked.remove(worst)
    if not ranked or (len(ranked) < len(harm) and holds(ranked)):
        return ranked
    count = bisect_left(range(1, len(ranked)), True, key=lambda count: not holds(ranked[:count]))
    mix = ranked[:count]
    for layer in sorted(ranked[count + 1 :], key=harm.__getitem__)[:SECOND_CHANCES]:
        if holds([*mix, layer]):
            mix.append(layer)
    return mix


def retreat(mix: Sequence[L], harm: Mapping[L, float], holds: Callable[[Sequence[L]], bool]) -> list[L]:
    """Give up the most harmful layers, twice as many each time, until the mix holds or is empty."""
    kept, step = sorted(mix, key=harm.__getitem__), 1
    while kept and not holds(kept):
        kept, step = kept[:-step], 2 * step
    return kept
