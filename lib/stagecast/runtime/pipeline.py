"""One stage list, run the same way on every backend."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch

from stagecast.errors import BackendError, DeclarationError, InputError
from stagecast.model.nesting import map_tensors
from stagecast.model.samples import Sample, model_inputs
from stagecast.model.stages import GraphStage, Padded, Stage, StageContext, TorchStage, graph_stages
from stagecast.model.state import Snapshot
from stagecast.model.trees import tree_leaves
from stagecast.runtime.backends.cuda_graphs import Recording, Replayer, buckets_between
from stagecast.runtime.backends.pytorch import AcceleratedRunner
from stagecast.runtime.backends.runner import Runner, Tensors
from stagecast.runtime.capacities import Capacities
from stagecast.runtime.carried import CarriedEntries
from stagecast.runtime.transfer import copy_on, to_host

# Methods that a model may have.
ASSEMBLY = "assemble_predictions"
WARM_UP_SAMPLES = "warm_up_samples"
# Context entries of the pipeline's own; a space keeps them apart from a model's names.
FIELDS, _PREDICTIONS = " fields", " predictions"


class Step(NamedTuple):
    name: str
    run: Callable[[StageContext], None]


class _Progress(NamedTuple):
    context: StageContext
    steps_done: int


def graph_input(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, bool) else value


def _padded(tensor: torch.Tensor, rows: int, padding: float) -> torch.Tensor:
    result = tensor.new_full((rows, *tensor.shape[1:]), padding)
    result[: len(tensor)] = tensor
    return result


class StagedPipeline:
    """A callable from a sample to predictions, which are fresh tensors on the host.

    With `cuda_graphs`, the stages up to the first that needs the host are replayed as one CUDA graph.
    `capture_blocker` then names that stage, if there is one. With `is_sequence`, the model may keep state from
    frame to frame, until `reset`. Not thread-safe.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        stages: Sequence[Stage],
        runners: Mapping[str, Runner],
        device: torch.device,
        name: str = "model",
        cuda_graphs: bool = False,
        is_sequence: bool = False,
    ) -> None:
        self.model, self.stages, self.runners, self.device, self.name = model, stages, runners, device, name
        self._graphs = graph_stages(stages)
        self._capacities = Capacities(name, self._graphs)
        self._padding: Mapping[str, float] = getattr(model, "input_padding", {})
        self.capture_blocker: str | None = None
        self._capturable = len(stages) + 1
        self._replayer: Replayer[_Progress] | None = None
        self._at_start = Snapshot(model) if is_sequence else None
        self._carried = CarriedEntries(model, device)
        # A replay runs no Python, so state in attributes would stand still.
        if cuda_graphs and device.type == "cuda" and (not is_sequence or self._carried.names):
            self._replayer = Replayer(device, self._padding)

    @property
    def steps(self) -> list[Step]:
        """Made on demand: they refer to the pipeline, which must not be part of a cycle if it is to be freed."""
        self._require_open()
        last_graph = next(position for position, stage in enumerate(self.stages) if stage is self._graphs[-1])
        return [
            Step(stage.name, partial(self._run_stage, stage, gives_fields=position >= last_graph))
            for position, stage in enumerate(self.stages)
        ] + [Step(ASSEMBLY, self._assemble)]

    @property
    def graph_count(self) -> int:
        return self._replayer.graph_count if self._replayer else 0

    def __call__(self, sample: Mapping[str, Any]) -> Any:
        inputs = self._inputs_of(sample)
        with torch.no_grad(), self._on_device():
            if progress := self._replay(inputs):
                return self.finish(StageContext(progress.context), self.steps[progress.steps_done :])
            steps = self.steps
            return self.finish(self._context_of(inputs), steps)

    def host_buffer(self, shape: Sequence[int], dtype: npt.DTypeLike = np.float32) -> np.ndarray:
        """An array that the GPU reads directly. Write a frame into it, and pass its first rows in the sample."""
        kind = torch.from_numpy(np.empty(0, dtype)).dtype
        return torch.empty(tuple(shape), dtype=kind, pin_memory=self.device.type == "cuda").numpy()

    def warm_up(self, sample: Mapping[str, Any], headroom: float = 2.0) -> None:
        """Compile, record and allocate now, so that no frame waits for it.

        For a model with `input_padding` that covers every size up to `headroom` times the sample's. Smaller frames
        are then padded to the sample's bucket, since each graph holds device memory of its own.
        """
        inputs, replayer = self._inputs_of(sample), self._replayer
        if replayer and inputs and inputs.keys() <= self._padding.keys():
            rows = max(len(tensor) for tensor in inputs.values())
            replayer.pads_further = False
            # Largest first, so that the smaller graphs fit into its working memory.
            for bucket in reversed(buckets_between(rows, int(rows * headroom))):
                padded = {name: _padded(each, bucket, self._padding[name]) for name, each in inputs.items()}
                with torch.no_grad(), self._on_device():
                    self._replay(padded)
            replayer.pads_further = True
        if hasattr(self.model, WARM_UP_SAMPLES):
            for other in getattr(self.model, WARM_UP_SAMPLES)(inputs):
                self(other)
        for _ in range(2):  # other shapes are recorded when they come again
            self(sample)
        self.reset()

    def reset(self) -> None:
        """Forget the frames so far, as at the start of a sequence."""
        self._carried.reset()
        if self._at_start:
            self._at_start.restore()

    def close(self) -> None:
        """Give back the device memory of the engines, graphs and model, unless something else refers to them."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._replayer, self._at_start = None, None
        self.model, self.stages, self.runners, self._graphs = torch.nn.Module(), (), {}, []
        self._carried = CarriedEntries(self.model, self.device)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, sample: Mapping[str, Any]) -> StageContext:
        return self._context_of(self._inputs_of(sample))

    def _context_of(self, inputs: Sample) -> StageContext:
        # Copies, so that glue which works in place leaves the caller's sample alone.
        return StageContext(map_tensors(partial(copy_on, self.device), inputs) | self._carried.entries())

    def finish(self, context: StageContext, steps: Sequence[Step]) -> Any:
        """Run these steps, then bring the predictions and the true counts to the host in one wait."""
        for step in steps:
            step.run(context)
        predictions, counts = to_host((context[_PREDICTIONS], self._capacities.counts(context)), self.device)
        self._capacities.check_counts(counts)
        self._carried.take_from(context)
        return predictions.trimmed() if isinstance(predictions, Padded) else predictions

    def check_limits(self, last_graph: GraphStage, context: StageContext) -> None:
        """The checks of capacity that are left for a frame that stops before the last graph."""
        self._capacities.check_sizes(last_graph, context)
        self._capacities.check_counts(self._capacities.counts(context))

    def _require_open(self) -> None:
        if not self._graphs:
            raise BackendError(f"{self.name} has been closed. Load it again.")

    def _on_device(self) -> torch.cuda.device:
        return torch.cuda.device(self.device.index if self.device.type == "cuda" else -1)

    def _run_stage(self, stage: Stage, context: StageContext, gives_fields: bool) -> None:
        context.reader = stage.name
        if isinstance(stage, TorchStage):
            written = stage.fn(context)
            if not isinstance(written, Mapping):
                raise DeclarationError(
                    f"stage '{stage.name}' returned a {type(written).__name__}. Return a mapping {{name: value}}."
                )
        else:
            written = self._run_graph(stage, context)
        context.update(written)
        if gives_fields:
            keys = dict(self._graphs[-1].output_fields)
            if isinstance(stage, GraphStage) and keys:
                written = {name: written[name] for name in keys}
            context[FIELDS] = context.get(FIELDS, {}) | {keys.get(name, name): v for name, v in written.items()}

    def _run_graph(self, stage: GraphStage, context: StageContext) -> Tensors:
        self._capacities.check_sizes(stage, context)
        runner = self.runners[stage.name]
        inputs = {name: graph_input(context[name]) for name in stage.inputs}
        if stage.trims_padding and self.device.type == "cuda" and not isinstance(runner, AcceleratedRunner):
            inputs = self._capacities.without_padding(stage, inputs, context)
        return runner(inputs)

    def _assemble(self, context: StageContext) -> None:
        assemble, fields = getattr(self.model, ASSEMBLY, None), self._fields(context)
        context[_PREDICTIONS] = assemble(fields) if assemble else fields

    def _fields(self, context: StageContext) -> Any:
        return context[FIELDS]

    def _inputs_of(self, sample: Mapping[str, Any]) -> Sample:
        return model_inputs(sample)

    def _replay(self, inputs: Sample) -> _Progress | None:
        if not self._replayer or not all(isinstance(each, torch.Tensor) for each in inputs.values()):
            return None
        try:
            return self._replayer(self._run_capturable, inputs, self._find_blocker)
        except InputError:
            return None  # the bucket is too large for an engine; the frame itself may fit

    def _run_capturable(self, inputs: Tensors) -> _Progress:
        context = StageContext(inputs | self._carried.entries())
        for step in self.steps[: self._capturable]:
            step.run(context)
        if self._capturable == len(self.steps):
            # What is not kept here, the graphs of other buckets can reuse.
            needed = [_PREDICTIONS, *self._capacities.count_names, *self._carried.names]
            context = StageContext({name: context[name] for name in needed})
        return _Progress(context, self._capturable)

    def _find_blocker(self, recording: Recording[_Progress]) -> bool:
        """Shorten the captured part to end before the first step that waits for the device."""

        def inspect(inputs: Tensors) -> None:
            context = StageContext(inputs | self._carried.entries())
            for position, step in enumerate(self.steps[: self._capturable]):
                if reason := self._obstacle(step, context):
                    self._capturable, self.capture_blocker = position, f"'{step.name}' {reason}"
                    return

        recording.rehearse(inspect)
        reaches_a_graph = any(step.name in self.runners for step in self.steps[: self._capturable + 1])
        if not (self._capturable and reaches_a_graph):
            self._replayer = None  # nothing worth recording; each engine replays on its own
        return self._replayer is not None

    def _obstacle(self, step: Step, context: StageContext) -> str | None:
        if step.name in self.runners and not self.runners[step.name].capturable:
            return "has a backend, a loop or a plugin that a CUDA graph cannot record"
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step.run(context)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught or ()):
            return "waits for the device (as .item(), a boolean mask or a copy from the host do)"
        if any(isinstance(leaf, torch.Tensor) and not leaf.is_cuda for leaf in tree_leaves(dict(context))):
            return "leaves a tensor on the host"
        return None
