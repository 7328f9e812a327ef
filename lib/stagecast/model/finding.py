"""Choosing which of a model's calls become graphs: the whole model, or else its modules from the top down."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from stagecast.errors import ConfigError, ExportError, choices
from stagecast.model.chain import found_in, found_stage
from stagecast.model.config import WHOLE_MODEL_PATH
from stagecast.model.found import ROOT, WHOLE_MODEL, FoundGraph, Link
from stagecast.model.nesting import describe_difference, holds_numbers
from stagecast.model.stages import GraphStage
from stagecast.model.survey import Call
from stagecast.model.wiring import Occurrence, feeds_directly, wire

# A call of an engine takes about as long as this much arithmetic, or as launching this many kernels.
LEAST_ARITHMETIC = 20_000_000
LEAST_OPERATORS = 16
MOST_FORMS = 4  # a module gets a graph for each set of flags that it is called with
TOO_SMALL = "it is too small to repay a call of an engine"
Paths = tuple[str, ...]  # of the modules that one graph calls, in order


@dataclass(frozen=True)
class Candidate:
    """A possible graph: all runs of the same chain of calls, with the same arguments apart from tensors."""

    runs: list[Occurrence]

    @property
    def graph(self) -> FoundGraph:
        used = {name for run in self.runs for name in run.used}
        return self.runs[0].graph(used)

    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        """Those on which the runs differ. Axes whose sizes agree in every run are taken to be the same axis."""
        names: dict[tuple[int, ...], str] = {}
        axes: dict[str, dict[int, str]] = {}
        for name in self.graph.inputs:
            shapes = [run.values[name].shape for run in self.runs]
            for axis, sizes in enumerate(zip(*shapes, strict=True)):
                if len(set(sizes)) > 1:
                    axis_name = names.setdefault(sizes, f"{name.replace('.', '_')}_{axis}")
                    axes.setdefault(name, {})[axis] = axis_name
        return axes


class Finder:
    """Proposes graphs. The caller tries those from `stages`, and calls `refuse` on any that fails, until none does.

    `roots` are a survey's calls of `forward`, one a frame. `parts` are the numbers of the frames that calibrate, and of
    those that verify: a graph must run in each part. `by_hand` are the module paths that config's `graphs` names.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        roots: Sequence[Call],
        parts: Sequence[Collection[int]] = (),
        by_hand: Sequence[str] | None = None,
    ) -> None:
        self._model = model
        self._roots = roots
        self._parts = parts
        self._by_hand = None
        if by_hand is not None:
            self._by_hand = [ROOT if path == WHOLE_MODEL_PATH else path for path in by_hand]
        self._reasons: dict[Paths, str] = {}  # why each cannot be a graph
        self._too_small: set[Call] = set()
        self._chosen: list[Candidate] = []
        for call in _walk(roots):
            if call.obstacle:
                self._reasons.setdefault((call.path,), call.obstacle)

    def stages(self) -> list[GraphStage]:
        self._too_small = set()
        self._chosen = self._candidates()
        if self._by_hand is not None:
            self._require_by_hand(self._by_hand)
        else:
            self._leave_out_the_small()
        if not self._chosen:
            raise ExportError(f"no part of the model can be a graph. As a whole, {self._reasons[ROOT,]}")
        names = _names([candidate.graph for candidate in self._chosen])
        return [self._stage(name, candidate) for name, candidate in zip(names, self._chosen, strict=True)]

    def refuse(self, stage: GraphStage, reason: str) -> None:
        found = found_in(stage)
        assert found
        self._reasons.setdefault(found.paths, reason)

    def notes(self) -> Iterator[str]:
        """For the stages last proposed: how much of the arithmetic they hold, and why the rest stays in PyTorch."""
        inside = {call for candidate in self._chosen for run in candidate.runs for call in run.calls}
        if self._roots[0] in inside:
            return
        total = max(sum(root.arithmetic for root in self._roots), 1)
        yield f"{sum(call.arithmetic for call in inside) / total:.1%} of the arithmetic runs in engines"
        groups: dict[str, list[Call]] = defaultdict(list)
        for call in _walk(self._roots, stop=inside):
            groups[self._reason_for(call)].append(call)
        for reason, calls in groups.items():
            own = sum(call.arithmetic - sum(child.arithmetic for child in call.children) for call in calls)
            if own or any(call.children for call in calls):
                share = f"{own / total:.1%} of the arithmetic"
                yield f"{_listed(calls)} in PyTorch, with {share}: {_with_line(reason, calls[0])}"

    def _reason_for(self, call: Call) -> str:
        if call in self._too_small:
            return TOO_SMALL
        if (call.path,) in self._reasons:
            return self._reasons[call.path,]
        if self._by_hand is not None:
            return "config's `graphs` leaves it out"
        return "it writes to its input" if call.overwritten else "it has no layer"

    def _stage(self, name: str, candidate: Candidate) -> GraphStage:
        graph = candidate.graph
        if graph.is_whole_model:
            parameters = inspect.signature(self._model.forward).parameters.values()
            graph.parameters = [
                each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            ]
        return found_stage(self._model, name, graph, onnx_dynamic_axes=candidate.dynamic_axes())

    def _leave_out_the_small(self) -> None:
        """Drop the candidates that would not repay a call of an engine. Where all are small, the largest are kept."""
        largest = max((run.arithmetic for each in self._chosen for run in each.runs), default=0)
        least = min(LEAST_ARITHMETIC, largest)

        def repays(run: Occurrence) -> bool:
            is_busy = run.operators >= LEAST_OPERATORS and run.arithmetic > 0
            return run.calls[0].path == ROOT or run.arithmetic >= max(least, 1) or is_busy

        while True:
            runs = [run for candidate in self._chosen for run in candidate.runs]
            # A module stays a graph if any one of its runs repays the call.
            kept = {run.calls[0].path for run in runs if repays(run)}
            small = [call for run in runs if run.calls[0].path not in kept for call in run.calls]
            if not small:
                return
            self._too_small.update(small)
            self._chosen = self._candidates()

    def _candidates(self) -> list[Candidate]:
        while True:
            groups: dict[str, list[Occurrence]] = defaultdict(list)
            for root in self._roots:
                for chain in self._chains([root]):
                    run = wire(chain)
                    groups[repr(run.links)].append(run)
            candidates = [Candidate(runs) for runs in groups.values()]
            problems = dict(self._problems(candidates))
            if not problems:
                return candidates
            # Chains are broken up first, since the other problems may be gone once their calls stand alone.
            of_chains = {paths: why for paths, why in problems.items() if len(paths) > 1}
            self._reasons |= of_chains or problems

    def _chains(self, calls: Sequence[Call]) -> Iterator[list[Call]]:
        """Group one module's calls into chains that feed each other. Calls left in PyTorch are searched inside."""
        chain: list[Call] = []
        for call in calls:
            is_allowed = self._is_allowed(call)
            if is_allowed and chain and self._by_hand is None and feeds_directly(chain[-1], call):
                chain.append(call)
                continue
            yield from self._whole_or_apart(chain)
            if is_allowed and self._may_begin(call):
                chain = [call]
            else:
                chain = []
                yield from self._chains(call.children)
        yield from self._whole_or_apart(chain)

    def _is_allowed(self, call: Call) -> bool:
        if (call.path,) in self._reasons or call in self._too_small:
            return False
        return self._by_hand is None or call.path in self._by_hand

    def _whole_or_apart(self, chain: list[Call]) -> Iterator[list[Call]]:
        """The chain, or each of its calls alone if it has been refused as a whole."""
        if tuple(call.path for call in chain) in self._reasons:
            for call in chain:
                yield from self._chains([call])
        elif chain:
            yield chain

    def _may_begin(self, call: Call) -> bool:
        """Only a layer begins a chain. One activation module is often called all over a model, and would begin many."""
        is_layer = call.has_weights or call.arithmetic > 0 or self._by_hand is not None
        return call.path == ROOT or (is_layer and not call.overwritten)

    def _problems(self, candidates: Sequence[Candidate]) -> Iterator[tuple[Paths, str]]:
        """Why candidates cannot be graphs: each by itself, or because several begin at the same module."""
        by_head = defaultdict(list)
        for candidate in candidates:
            by_head[candidate.graph.paths[0]].append(candidate)
            if problem := self._problem(candidate):
                yield candidate.graph.paths, problem
        for path, rivals in by_head.items():
            heads = [each.graph.links[0] for each in rivals]
            # At run time, a call's arguments must say which of these graphs it is.
            distinct_arguments = {repr([head.takes, head.kinds]) for head in heads}
            most_forms = 1 if path == ROOT else MOST_FORMS
            if len(distinct_arguments) < len(heads):
                problem = "what it gives differs between calls that look alike"
            elif len(heads) > most_forms:
                problem = f"its calls differ too much: in one, {_difference(*heads[:2])}"
            else:
                continue
            yield from ((each.graph.paths, problem) for each in rivals)

    def _problem(self, candidate: Candidate) -> str | None:
        graph = candidate.graph
        frames = {run.calls[0].frame for run in candidate.runs}
        if not graph.inputs or not graph.outputs:
            return "it computes no tensor from a tensor"
        if any(frames.isdisjoint(part) for part in self._parts):
            return "it runs in too few frames to be both calibrated and verified"
        if candidate.dynamic_axes() and any(holds_numbers(link.gives) for link in graph.links):
            return "it returns a number, which may depend on a size"
        return None

    def _require_by_hand(self, paths: Sequence[str]) -> None:
        called = {call.path for call in _walk(self._roots)}
        chosen = {candidate.graph.paths[0] for candidate in self._chosen}
        for path in paths:
            if path in chosen:
                continue
            if path not in called:
                raise ConfigError(f"graphs: forward calls no module '{path}'. {choices(path, called - {ROOT})}")
            reason = self._reasons.get((path,), "it lies inside another graph, or writes to its input")
            raise ConfigError(f"graphs: '{path or WHOLE_MODEL_PATH}' cannot be a graph: {reason}.")


def _walk(calls: Sequence[Call], stop: Collection[Call] = ()) -> Iterator[Call]:
    for call in calls:
        if call not in stop:
            yield call
            yield from _walk(call.children, stop)


def _difference(first: Link, second: Link) -> str:
    if first.takes == second.takes:
        return "a tensor has another type or number of axes"
    return describe_difference(first.takes, second.takes)


def _names(graphs: Sequence[FoundGraph]) -> list[str]:
    """Graphs with the same stem are numbered. Case is ignored, because some file systems ignore it."""
    names = []
    counts: Counter[str] = Counter()
    for stem in map(_stem, graphs):
        counts[stem.lower()] += 1
        number = counts[stem.lower()]
        names.append(stem if number == 1 else f"{stem}-{number}")
    return names


def _stem(graph: FoundGraph) -> str:
    """The module's path or, for a chain, `first+last`."""
    stem = graph.paths[0]
    if len(graph.paths) > 1:
        stem += "+" + graph.paths[-1].rpartition(".")[2]
    if stem == ROOT:
        return WHOLE_MODEL
    if stem == WHOLE_MODEL:  # a submodule that happens to have that name
        return f"self.{WHOLE_MODEL}"
    return re.sub(r"[^\w.+]", "_", stem, flags=re.ASCII)


def _listed(calls: Sequence[Call]) -> str:
    paths = list(dict.fromkeys(call.path or "forward" for call in calls))
    others = f" and {len(paths) - 2} more" if len(paths) > 2 else ""
    return f"{', '.join(paths[:2])}{others} {'stays' if len(paths) == 1 else 'stay'}"


def _with_line(reason: str, call: Call) -> str:
    """An export's error has the line at which it failed. Other reasons get that of the call."""
    first, *rest = reason.splitlines()
    place = next((line.strip() for line in rest if line.startswith("  at ")), f"at {call.line}")
    return first if reason == TOO_SMALL else f"{first.rstrip('.')} ({place})"
