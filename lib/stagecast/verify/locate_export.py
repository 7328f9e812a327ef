"""The innermost module whose own export already differs from PyTorch.

Each candidate is exported alone, on the inputs that it really got. Comparing tensors inside one graph would
blame every layer that a rewrite has folded into its neighbour.
"""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from stagecast.errors import StagecastError
from stagecast.graph.export.exporter import export_stage
from stagecast.graph.files import save_model
from stagecast.model.config import Onnx
from stagecast.model.samples import copied
from stagecast.model.stages import GraphStage
from stagecast.model.trees import tree_flatten, tree_leaves, tree_unflatten
from stagecast.runtime.backends.signature import Signature
from stagecast.verify.comparison import Frame
from stagecast.verify.export_checks import ExportVerifier


class _Call(torch.nn.Module):
    """One call of a module, with its tensors as positional inputs and all else fixed."""

    def __init__(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.called = module
        leaves, self._structure = tree_flatten((args, kwargs))
        self._places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.inputs = {f"input_{place}": leaves[place].clone() for place in self._places}
        self._leaves = [None if place in self._places else leaf for place, leaf in enumerate(leaves)]

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(self._places, tensors, strict=True))
        leaves = [given.get(place, leaf) for place, leaf in enumerate(self._leaves)]
        args, kwargs = tree_unflatten(leaves, self._structure)
        return [leaf for leaf in tree_leaves(self.called(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]


@torch.no_grad()
def locate_in_export(stage: GraphStage, frame: Frame, options: Onnx) -> str:
    """`frame` is one on which the stage's export differs from its module."""
    inputs = {name: frame.read()[name] for name in stage.inputs}
    plain = dataclasses.replace(stage, onnx_transforms=(), onnx_dynamic_axes={}, capacities={})
    if not _differs(plain, inputs, options):
        if stage.onnx_transforms:
            return "in its onnx_transforms, or at a baked-in size: a plain export of these shapes is right"
        return "at a size that was baked in: an export of just these shapes is right. Look for a branch on a size"
    whole_model = getattr(stage.module, "whole_model", stage.module)
    paths = {module: path for path, module in whole_model.named_modules()}
    call = _innermost_differing(_Call(stage.module, tuple(inputs.values()), {}), options)
    if path := paths.get(call.called):
        return f"in module '{path}' ({type(call.called).__name__})"
    return f"in {type(whole_model).__name__}.forward itself"


def _innermost_differing(call: _Call, options: Onnx) -> _Call:
    for inner in _inner_calls(call):
        if _call_differs(inner, options):
            return _innermost_differing(inner, options)
    return call


def _inner_calls(call: _Call) -> Iterator[_Call]:
    """The first call of each module that this one calls directly."""
    calls: dict[torch.nn.Module, _Call] = {}
    depth = 0

    def enter(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal depth
        if depth == 0 and module not in calls:
            calls[module] = _Call(module, args, kwargs)
        depth += 1

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1

    inner = [module for module in call.called.modules() if module is not call.called]
    hooks = [module.register_forward_pre_hook(enter, with_kwargs=True) for module in inner]
    hooks += [module.register_forward_hook(leave) for module in inner]
    try:
        call(*copied(call.inputs).values())
    finally:
        for hook in hooks:
            hook.remove()
    return iter(calls.values())


def _call_differs(call: _Call, options: Onnx) -> bool:
    with suppress(StagecastError):  # what does not export alone cannot be blamed
        results = call(*copied(call.inputs).values())
        outputs = [f"output_{place}" for place in range(len(results))]
        return _differs(GraphStage("part", call, list(call.inputs), outputs), call.inputs, options)
    return False


def _differs(stage: GraphStage, inputs: dict[str, torch.Tensor], options: Onnx) -> bool:
    model, _ = export_stage(stage, inputs, options)
    with tempfile.TemporaryDirectory() as folder:
        signature = Signature.of(model)
        path = Path(folder, "part.onnx")
        save_model(model, path)
        frame = Frame("these inputs", lambda: copied(inputs))
        return not ExportVerifier(stage, path, signature, {}).holds_on(frame)
