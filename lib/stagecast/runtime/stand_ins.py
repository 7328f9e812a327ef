"""Runners in place of the calls that found graphs stand for, while the model's own `forward` runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stagecast.errors import InputError
from stagecast.model.calls import Arguments, hand_back, handled_by, intercept
from stagecast.model.found import FoundGraph, Link
from stagecast.model.nesting import Nest, NotData, describe_difference, flatten, rebuild
from stagecast.model.trees import tree_leaves
from stagecast.runtime.backends.runner import Runner

REDEPLOY = "Deploy with a frame that makes this call, or choose other `graphs`."


@dataclass
class _Run:
    """One run of a graph that stands for several module calls. It collects their inputs, and runs at the last call."""

    label: str
    name: str
    graph: FoundGraph
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    copies: dict[str, torch.Tensor] = field(default_factory=dict)  # of earlier calls' inputs, as they were then
    calls_done: int = 0

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.label}/{self.name}: the engine was not built for this call: {problem}. {REDEPLOY}")


class _Pending(torch.Tensor):
    """What a call inside a graph gives. It has no values, and may only go into the graph's next call."""

    run: _Run
    slot: str

    @classmethod
    def of(cls, run: _Run, slot: str) -> _Pending:
        pending = torch.empty(0).as_subclass(cls)
        pending.run = run
        pending.slot = slot
        return pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pending = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        raise pending.run.error("forward reads a tensor that stays inside the engine, as it did in no frame")


class StandIns:
    """Intercepts the calls of a model's modules, and answers those that belong to a graph from its runner.

    It raises InputError where `forward` makes other calls than it did in the frames that the graphs were found on.
    """

    def __init__(
        self, model: torch.nn.Module, graphs: Mapping[str, FoundGraph], runners: Mapping[str, Runner], label: str
    ) -> None:
        self._graphs = graphs
        self._runners = runners
        self._label = label
        self._paths = {model.get_submodule(path): path for graph in graphs.values() for path in graph.paths}
        self._begun_by: dict[str, list[str]] = defaultdict(list)  # by a module's path, the graphs that start with it
        for name, graph in graphs.items():
            self._begun_by[graph.paths[0]].append(name)
        intercept(self._paths)

    def __call__(self, module: torch.nn.Module, arguments: Arguments, as_meant: Callable[[], Any]) -> Any:
        path = self._paths.get(module)
        try:
            nest, leaves = flatten(arguments)
        except NotData as error:
            if path in self._begun_by:
                raise self._begin(self._begun_by[path][0]).error(f"the argument {error}") from None
            return as_meant()
        tensors = [tensor for _, tensor in leaves]
        run = next((each.run for each in tensors if isinstance(each, _Pending)), None)
        if run is None:
            if path not in self._begun_by:
                return as_meant()
            name = self._choose(self._begun_by[str(path)], nest, tensors)
            run = self._begin(name)
        link = self._take(run, path, nest, tensors)
        if run.calls_done == len(run.graph.links):
            self._execute(run)
        else:  # forward may write to an input before the last call comes
            given = [name for name in run.graph.inputs if name in run.tensors and name not in run.copies]
            run.copies |= {name: run.tensors[name].clone() for name in given}
        results = (run.tensors[slot] if slot in run.tensors else _Pending.of(run, slot) for slot in link.writes)
        return hand_back(rebuild(link.gives, results), arguments, link.fills)

    def _begin(self, name: str) -> _Run:
        return _Run(self._label, name, self._graphs[name])

    def _choose(self, names: Sequence[str], nest: Nest, tensors: Sequence[torch.Tensor]) -> str:
        """The graph whose first call is most like this one. If none fits, that one gives the most useful error."""
        if len(names) == 1:
            return names[0]
        kinds = [(tensor.ndim, str(tensor.dtype)) for tensor in tensors]
        firsts = {name: self._graphs[name].links[0] for name in names}
        return max(names, key=lambda name: (firsts[name].takes == nest, firsts[name].kinds == kinds))

    def _take(self, run: _Run, path: str | None, nest: Nest, tensors: Sequence[torch.Tensor]) -> Link:
        """Check that this is the call that the graph expects next, and note its inputs."""
        links = run.graph.links
        if run.calls_done == len(links) or links[run.calls_done].path != path:
            raise run.error(f"in no frame did '{path}' come next")
        link = links[run.calls_done]
        if nest != link.takes:
            raise run.error(f"in the arguments of '{path}', {describe_difference(link.takes, nest)}")
        # Earlier calls gave placeholders for these, so a real tensor in their place is not the one that was traced.
        earlier = {slot for each in links[: run.calls_done] for slot in each.writes} - run.tensors.keys()
        for slot, tensor in zip(link.reads, tensors, strict=True):
            if isinstance(tensor, _Pending):
                is_expected = tensor.run is run and tensor.slot == slot
            else:
                is_expected = slot not in earlier and run.tensors.setdefault(slot, tensor) is tensor
            if not is_expected:
                raise run.error(f"'{path}' gets another tensor than '{slot}'")
        run.calls_done += 1
        return link

    def _execute(self, run: _Run) -> None:
        tensors = run.tensors | run.copies
        with handled_by(None):  # the runner may be the modules themselves
            outputs = self._runners[run.name]({name: tensors[name] for name in run.graph.inputs})
        # A runner reuses its buffers, and the model may call it again while it holds these.
        run.tensors |= {name: tensor.clone() for name, tensor in outputs.items()}
