"""Calls that feed each other directly, as one graph with named tensors."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stagecast.model.found import ROOT, FoundGraph, Link
from stagecast.model.survey import Call, Value


@dataclass(frozen=True)
class Occurrence:
    """One run of a would-be graph. `values` has a tensor of each name."""

    calls: Sequence[Call]
    links: list[Link]
    values: dict[str, Value]
    given: list[str]  # the names that come from outside
    used: set[str]

    @property
    def arithmetic(self) -> int:
        return sum(call.arithmetic for call in self.calls)

    @property
    def operators(self) -> int:
        return sum(call.operators for call in self.calls)

    def graph(self, used: set[str]) -> FoundGraph:
        """`used` are the names that any of its runs reads."""
        inputs = [name for name in self.given if name in used or self.links[0].path == ROOT]
        outputs = [name for name in dict.fromkeys(self.links[-1].writes) if name not in self.given]
        return FoundGraph(links=self.links, inputs=inputs, outputs=outputs)


def feeds_directly(first: Call, second: Call) -> bool:
    """Whether nothing but `second` looks at what `first` computed, so that it need never leave the engine."""
    taken = {value.origin: place for place, value in enumerate(second.reads)}
    computed = [value for value in first.writes if not _is_from_outside(value)]
    is_private = all(value.readers <= ({second} if value in taken else set()) for value in computed)
    may_overwrite = {taken[value] for value in computed if value in taken}
    return is_private and bool(may_overwrite) and second.overwritten <= may_overwrite


def wire(calls: Sequence[Call]) -> Occurrence:
    names: dict[Value, str] = {}
    values: dict[str, Value] = {}
    given, used, links = [], set(), []

    def name_of(value: Value, fallback: str) -> str:
        if value.origin in names:
            names[value] = names[value.origin]
            return names[value]
        label = value.label if calls[0].path == ROOT else re.sub(r"[^\w.]", "_", value.label)
        stem = label if label[:1].isalpha() else "_".join(filter(None, [fallback, label]))
        names[value] = next(name for name in _numbered(stem) if name not in values)
        values[names[value]] = value
        if value.writer is None:
            given.append(names[value])
        return names[value]

    for call in calls:
        reads = [name_of(value, "input") for value in call.reads]
        writes = [name_of(value, "output") for value in call.writes]
        used |= {reads[place] for place in call.used}
        kinds = [(len(value.shape), value.dtype) for value in call.reads]
        nests = {"takes": call.takes, "gives": call.gives}
        links.append(Link(path=call.path, reads=reads, kinds=kinds, writes=writes, fills=call.fills, **nests))
    return Occurrence(calls, links, values, given, used)


def _is_from_outside(value: Value) -> bool:
    """Whether a call only handed it on, and had it from no call beside it."""
    return value.origin is not None and value.origin.origin is None


def _numbered(stem: str) -> Iterator[str]:
    yield stem
    yield from (f"{stem}_{number}" for number in range(2, 1 << 30))
