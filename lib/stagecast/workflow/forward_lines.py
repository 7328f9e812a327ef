"""Where the user's code for each graph begins, so that a failure can point at it."""

import inspect
from collections.abc import Sequence
from pathlib import Path

import torch

from stagecast.model.chain import found_in
from stagecast.model.stages import Stage, graph_stages
from stagecast.verify.measurements import PIPELINE
from stagecast.workflow.imports import place_in_code


def forward_lines(model: torch.nn.Module, stages: Sequence[Stage]) -> dict[str, str]:
    """`file:line` for each graph and for the pipeline. A graph that is one of torch's modules gets the model's."""
    lines = {PIPELINE: _forward_line(model)}
    for graph in graph_stages(stages):
        found = found_in(graph)
        module = dict(model.named_modules()).get(found.paths[0], model) if found else graph.module
        lines[graph.name] = _forward_line(module) or lines[PIPELINE]
    return {subject: line for subject, line in lines.items() if line}


def _forward_line(module: torch.nn.Module) -> str | None:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code is None or Path(code.co_filename).is_relative_to(Path(torch.__file__).parent):
        return None
    return place_in_code(code.co_filename, code.co_firstlineno, f"{type(module).__name__}.forward")
