"""A found graph as a module: its calls, one after the other."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stagecast.errors import ArtifactError
from stagecast.model.building import as_predictions, call_forward
from stagecast.model.calls import split_arguments
from stagecast.model.found import ROOT, FoundGraph, Link
from stagecast.model.nesting import flatten, rebuild
from stagecast.model.stages import GraphStage


class Chain(torch.nn.Module):
    """Its modules keep their paths below `whole_model`, so that nodes are named as in the model."""

    def __init__(self, model: torch.nn.Module | None, found: FoundGraph) -> None:
        """Without a model the chain cannot run, and only describes the calls that an engine replaces."""
        super().__init__()
        self.found = found
        self.whole_model = torch.nn.Module()
        if model is None:
            return
        if found.is_whole_model:
            self.whole_model = model
        else:
            for path in sorted(set(found.paths)):
                _graft(self.whole_model, path, _submodule(model, path))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = dict(zip(self.found.inputs, inputs, strict=True))
        unread = torch.empty(0)  # stands in for an argument that the module never reads
        for link in self.found.links:
            arguments = rebuild(link.takes, (tensors.get(name, unread) for name in link.reads))
            _, results = flatten(self._call(link, arguments))
            tensors.update(zip(link.writes, (tensor for _, tensor in results), strict=True))
        return tuple(tensors[name] for name in self.found.outputs)

    def _call(self, link: Link, arguments: dict[Any, Any]) -> Any:
        if link.path == ROOT:
            return as_predictions(call_forward(self.whole_model, arguments))
        args, kwargs = split_arguments(arguments)
        return self.whole_model.get_submodule(link.path)(*args, **kwargs)


def found_stage(model: torch.nn.Module | None, name: str, found: FoundGraph, **fields: Any) -> GraphStage:
    return GraphStage(name, Chain(model, found), found.inputs, found.outputs, **fields)


def found_in(stage: object) -> FoundGraph | None:
    """None for a stage that the model declared."""
    module = getattr(stage, "module", None)
    return module.found if isinstance(module, Chain) else None


def flat_model(inputs: Sequence[str], outputs: Sequence[str]) -> FoundGraph:
    """A whole model from named tensors to named tensors, which is all that format version 1 knew."""
    takes = _nest_of_names(inputs)
    gives = _nest_of_names(outputs)
    link = Link(path=ROOT, takes=takes, reads=list(inputs), gives=gives, writes=list(outputs))
    return FoundGraph(links=[link], inputs=link.reads, outputs=link.writes)


def _nest_of_names(names: Sequence[str]) -> Mapping[str, Any]:
    return flatten(dict.fromkeys(names, torch.empty(0)))[0]


def _submodule(model: torch.nn.Module, path: str) -> torch.nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError:
        raise ArtifactError(
            f"the model no longer has the module '{path}', which was a graph. Deploy it again."
        ) from None


def _graft(tree: torch.nn.Module, path: str, module: torch.nn.Module) -> None:
    """Put the module at the dotted `path` below `tree`, adding empty modules on the way."""
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(tree, parent):
            tree.add_module(parent, torch.nn.Module())
        tree = tree.get_submodule(parent)
    if not hasattr(tree, name):  # it is there already if one of its parents was grafted
        tree.add_module(name, module)
