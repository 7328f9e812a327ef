"""Calls that feed each other directly, as one graph with named tensors."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stagecast.model.found import ROOT, FoundGraph, Link
from stagecast.model.survey import Call, Value


@dataclass(frozen=True)
class Occurrence:
    """One run of a chain of calls that may become a graph. `values` holds the tensor of each name."""

    calls: Sequence[Call]
    links: list[Link]
    values: dict[str, Value]
    given: list[str]  # the names that come from outside
    used: set[str]  # the names that a call looks at

    @property
    def arithmetic(self) -> int:
        return sum(call.arithmetic for call in self.calls)

    @property
    def operators(self) -> int:
        return sum(call.operators for call in self.calls)

    def graph(self, used: set[str]) -> FoundGraph:
        """`used` are the names that any run of this chain looks at. Other arguments are no inputs of the graph."""
        inputs = [name for name in self.given if name in used or self.links[0].path == ROOT]
        outputs = [name for name in dict.fromkeys(self.links[-1].writes) if name not in self.given]
        return FoundGraph(links=self.links, inputs=inputs, outputs=outputs)


def feeds_directly(first: Call, second: Call) -> bool:
    """Whether nothing but `second` looks at what `first` computed, so that it need never leave the engine."""
    taken = {value.origin: place for place, value in enumerate(second.reads)}
    computed = [value for value in first.writes if not _is_from_outside(value)]
    for value in computed:
        allowed_readers = {second} if value in taken else set()
        if not value.readers <= allowed_readers:
            return False
    passed_places = {taken[value] for value in computed if value in taken}
    # `second` may write to what `first` gave it, since nobody else sees that.
    return bool(passed_places) and second.overwritten <= passed_places


def wire(calls: Sequence[Call]) -> Occurrence:
    names: dict[Value, str] = {}
    values: dict[str, Value] = {}
    given: list[str] = []
    used: set[str] = set()
    links: list[Link] = []

    def name_of(value: Value, fallback: str) -> str:
        if value.origin in names:
            names[value] = names[value.origin]
            return names[value]
        label = value.label if calls[0].path == ROOT else re.sub(r"[^\w.]", "_", value.label)
        if not label:
            label = fallback
        elif not label[0].isalpha():
            label = f"{fallback}_{label}"
        name = next(each for each in _numbered(label) if each not in values)
        names[value] = name
        values[name] = value
        if value.writer is None:
            given.append(name)
        return name

    for call in calls:
        reads = [name_of(value, "input") for value in call.reads]
        writes = [name_of(value, "output") for value in call.writes]
        used |= {reads[place] for place in call.used}
        kinds = [(len(value.shape), value.dtype) for value in call.reads]
        link = Link(
            path=call.path,
            takes=call.takes,
            reads=reads,
            kinds=kinds,
            gives=call.gives,
            writes=writes,
            fills=call.fills,
        )
        links.append(link)
    return Occurrence(calls, links, values, given, used)


def _is_from_outside(value: Value) -> bool:
    """Whether a result is just an argument of its call, and no sibling call had computed that argument."""
    return value.origin is not None and value.origin.origin is None


def _numbered(stem: str) -> Iterator[str]:
    yield stem
    yield from (f"{stem}_{number}" for number in itertools.count(2))
