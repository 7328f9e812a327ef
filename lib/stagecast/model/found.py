"""A graph that stagecast found in a model's `forward`: which calls it stands for. docs/finding.md describes it."""

from typing import Any

from pydantic import BaseModel

WHOLE_MODEL = "model"  # the name of the graph that is all of `forward`
ROOT = ""  # the model's own path


class Link(BaseModel):
    """One call of a module. Tensors pass between a graph's calls under names."""

    path: str
    takes: Any  # the arguments without their tensors: a nest, as nesting.py defines it
    reads: list[str]  # a name for each tensor in them
    kinds: list[tuple[int, str]] = []  # each one's number of axes, and its type
    gives: Any  # the nest of the result
    writes: list[str]  # a name for each tensor in that; one that is in `reads` too is returned unchanged
    fills: str | None = None  # a dict among the arguments that the call writes its results into, and returns


class FoundGraph(BaseModel):
    links: list[Link]
    inputs: list[str]  # those of the arguments that are read
    outputs: list[str]
    parameters: list[str] | None = (
        None  # the named ones of the whole model's `forward`; if there are none, it takes any
    )

    @property
    def is_whole_model(self) -> bool:
        return self.links[0].path == ROOT

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(link.path for link in self.links)
