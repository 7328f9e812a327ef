"""Pipelines of the graphs that were found in a model's `forward`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stagecast.errors import InputError
from stagecast.model.building import as_predictions, call_forward
from stagecast.model.calls import handled_by
from stagecast.model.chain import found_in
from stagecast.model.found import FoundGraph
from stagecast.model.nesting import NotData, describe_difference, flatten, rebuild
from stagecast.model.samples import Sample, model_inputs
from stagecast.model.stages import Stage, StageContext
from stagecast.runtime.backends.runner import Runner
from stagecast.runtime.pipeline import ASSEMBLY, FIELDS, StagedPipeline, Step
from stagecast.runtime.stand_ins import REDEPLOY, StandIns


def open_pipeline(
    model: torch.nn.Module,
    stages: Sequence[Stage],
    runners: Mapping[str, Runner],
    device: torch.device,
    name: str = "model",
    cuda_graphs: bool = False,
    is_sequence: bool = False,
) -> StagedPipeline:
    """The kind of pipeline that suits the stages: declared ones, one found graph, or found graphs inside `forward`."""
    found = found_in(stages[0])
    if found and not found.is_whole_model:
        return GluedPipeline(model, stages, runners, device, name, False, is_sequence)
    kind = WholeModelPipeline if found else StagedPipeline
    return kind(model, stages, runners, device, name, cuda_graphs, is_sequence)


class WholeModelPipeline(StagedPipeline):
    """One graph is all of `forward`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        (self._found,) = _graphs_of(self.stages).values()

    def _inputs_of(self, sample: Mapping[str, Any]) -> Sample:
        inputs = model_inputs(sample)
        (link,) = self._found.links
        try:
            nest, leaves = flatten({name: inputs[name] for name in link.takes["keys"] if name in inputs})
        except NotData as error:
            raise self._error(str(error)) from None
        if nest != link.takes:
            raise self._error(describe_difference(link.takes, nest))
        # An entry that `forward` would take, but that the graph has no input for, must not be ignored in silence.
        parameters = self._found.parameters
        if parameters is not None:
            for name in inputs:
                is_taken = name in parameters or not parameters
                if is_taken and name not in link.takes["keys"]:
                    raise self._error(f"no frame had '{name}'")
        return dict(zip(link.reads, (tensor for _, tensor in leaves), strict=True))

    def _fields(self, context: StageContext) -> Any:
        (link,) = self._found.links
        return rebuild(link.gives, (context[name] for name in link.writes))

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self.name}: the engine was not built for this sample: {problem}. {REDEPLOY}")


class GluedPipeline(StagedPipeline):
    """`forward` runs in PyTorch, with runners in place of some of its modules. Each engine replays on its own."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stand_ins: StandIns | None = StandIns(self.model, _graphs_of(self.stages), self.runners, self.name)
        self.capture_blocker = "'forward' is the model's own Python, which may branch"

    @property
    def steps(self) -> list[Step]:
        self._require_open()
        return [Step("forward", self._run_forward), Step(ASSEMBLY, self._assemble)]

    def close(self) -> None:
        self._stand_ins = None
        super().close()

    def _run_forward(self, context: StageContext) -> None:
        with handled_by(self._stand_ins):
            context[FIELDS] = as_predictions(call_forward(self.model, context))


def _graphs_of(stages: Sequence[Stage]) -> dict[str, FoundGraph]:
    return {stage.name: found for stage in stages if (found := found_in(stage))}
