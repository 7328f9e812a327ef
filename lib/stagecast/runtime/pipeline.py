"""One stage list, run the same way on every backend."""

from __future__ import annotations

import math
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
from stagecast.runtime.backends.branches import join_branches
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
FIELDS = " fields"  # what the last graph and the stages after it wrote, which ASSEMBLY takes
_PREDICTIONS = " predictions"


class Step(NamedTuple):
    name: str
    run: Callable[[StageContext], None]


class _Progress(NamedTuple):
    """How far a CUDA graph takes a frame. The remaining steps run in Python."""

    context: StageContext
    steps_done: int


def graph_input(value: Any) -> Any:
    """A graph takes only tensors, so a flag becomes one."""
    return torch.tensor(value) if isinstance(value, bool) else value


def _padded(tensor: torch.Tensor, rows: int, padding: float) -> torch.Tensor:
    result = tensor.new_full((rows, *tensor.shape[1:]), padding)
    result[: len(tensor)] = tensor
    return result


class StagedPipeline:
    """A callable from a sample to predictions, which are fresh tensors on the host.

    `stagecast.load` makes it. It is not thread-safe.

    With `cuda_graphs`, the stages up to the first that needs the host are replayed as one CUDA graph. With
    `is_sequence`, the model may keep state from frame to frame, until `reset`.

    Attributes:
        runners: What runs each graph, by its stage's name. A runner's `executed_by` says so in words.
        capture_blocker: Why the pipeline is not one CUDA graph, once that is known; or None.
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
        self.model = model
        self.stages = stages
        self.runners = runners
        self.device = device
        self.name = name
        self._graphs = graph_stages(stages)
        self._capacities = Capacities(name, self._graphs)
        self._padding: Mapping[str, float] = getattr(model, "input_padding", {})
        self.capture_blocker: str | None = None
        self._capturable = len(stages) + 1  # how many of the first steps a CUDA graph may hold; at first, all
        self._replayer: Replayer[_Progress] | None = None
        self._at_start = Snapshot(model) if is_sequence else None
        self._carried = CarriedEntries(model, device)
        # A replay runs no Python, so it would not update state that the model keeps in attributes.
        if cuda_graphs and device.type == "cuda" and (not is_sequence or self._carried.names):
            self._replayer = Replayer(device, self._padding)

    @property
    def steps(self) -> list[Step]:
        """The stages, then the assembly of the predictions.

        They refer to the pipeline, so storing them would make a cycle that delays freeing its device memory.
        """
        self._require_open()
        last_graph = next(position for position, stage in enumerate(self.stages) if stage is self._graphs[-1])
        stage_steps = [
            Step(stage.name, partial(self._run_stage, stage, gives_fields=position >= last_graph))
            for position, stage in enumerate(self.stages)
        ]
        return [*stage_steps, Step(ASSEMBLY, self._assemble)]

    @property
    def graph_count(self) -> int:
        """How many CUDA graphs of the pipeline have been recorded, not counting those of single engines."""
        return self._replayer.graph_count if self._replayer else 0

    def __call__(self, sample: Mapping[str, Any]) -> Any:
        """Run one frame.

        Args:
            sample: The keyword arguments of the model's `forward`. Tensors may be on any device, or be NumPy arrays.
                They are not changed, and `labels` is ignored.

        Returns:
            The predictions, on the host. No later frame changes them.

        Raises:
            InputError: The frame exceeds a capacity, or has a shape, type or structure that a graph does not take.
            DeclarationError: A stage reads an entry that nothing wrote, or returns something other than a mapping.
            BackendError: The backend failed, or the pipeline has been closed.
        """
        inputs = self._inputs_of(sample)
        with torch.no_grad(), self._on_device():
            if progress := self._replay(inputs):
                return self.finish(StageContext(progress.context), self.steps[progress.steps_done :])
            steps = self.steps
            return self.finish(self._context_of(inputs), steps)

    def host_buffer(self, shape: Sequence[int], dtype: npt.DTypeLike = np.float32) -> np.ndarray:
        """Allocate an array in pinned memory, which the GPU reads without a copy on the host.

        Write a frame into it, and pass its first rows in the sample. It may be written again once the call has
        returned. On the CPU it is an ordinary array.

        Args:
            shape: Large enough for the largest frame.
            dtype: A NumPy type.
        """
        kind = torch.from_numpy(np.empty(0, dtype)).dtype
        return torch.empty(tuple(shape), dtype=kind, pin_memory=self.device.type == "cuda").numpy()

    def warm_up(self, sample: Mapping[str, Any], headroom: float = 2.0) -> None:
        """Compile, record and allocate now, so that no frame waits for it.

        It ends with `reset`, and raises what calling the pipeline does.

        Args:
            sample: A frame of the usual size.
            headroom: For a model with `input_padding`, CUDA graphs are recorded for frames of up to this many times
                the sample's size. Each holds device memory, so they are few, and a frame is padded to the next.
        """
        inputs = self._inputs_of(sample)
        replayer = self._replayer
        if replayer and inputs and inputs.keys() <= self._padding.keys():
            rows = max(len(tensor) for tensor in inputs.values())
            replayer.pads_further = False
            self._record_buckets(inputs, buckets_between(rows, int(rows * headroom)))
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
        self._replayer = None
        self._at_start = None
        self.model = torch.nn.Module()
        self.stages = ()
        self.runners = {}
        self._graphs = []
        self._carried = CarriedEntries(self.model, self.device)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, sample: Mapping[str, Any]) -> StageContext:
        """A frame's first context, for a caller that runs `steps` itself and then calls `finish`."""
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
        """Check the capacities for a caller that stops before the last graph, and so never calls `finish`."""
        self._capacities.check_sizes(last_graph, context)
        self._capacities.check_counts(self._capacities.counts(context))

    def _record_buckets(self, inputs: Sample, buckets: Sequence[int]) -> None:
        """Record a graph for the first bucket, and for each other that has no graph of less than twice its size."""
        recorded = math.inf
        # Largest first, so that the smaller graphs fit into its working memory.
        for bucket in reversed(buckets):
            if bucket == buckets[0] or recorded >= 2 * bucket:
                padded = {name: _padded(each, bucket, self._padding[name]) for name, each in inputs.items()}
                with torch.no_grad(), self._on_device():
                    recorded = bucket if self._replay(padded) else recorded

    def _require_open(self) -> None:
        if not self._graphs:
            raise BackendError(f"{self.name} has been closed. Load it again.")

    def _on_device(self) -> torch.cuda.device:
        """Make the pipeline's GPU the current one. With the index -1, torch leaves that alone."""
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
            # `output_fields`, if the last graph has them, choose among its outputs and rename them.
            keys = dict(self._graphs[-1].output_fields)
            if isinstance(stage, GraphStage) and keys:
                written = {name: written[name] for name in keys}
            fields = {keys.get(name, name): value for name, value in written.items()}
            context[FIELDS] = context.get(FIELDS, {}) | fields

    def _run_graph(self, stage: GraphStage, context: StageContext) -> Tensors:
        self._capacities.check_sizes(stage, context)
        runner = self.runners[stage.name]
        inputs = {name: graph_input(context[name]) for name in stage.inputs}
        if self.device.type == "cuda" and not isinstance(runner, AcceleratedRunner):
            join_branches(self.device)  # an accelerated module waits for each when it needs it
            if stage.trims_padding:
                inputs = self._capacities.without_padding(stage, inputs, context)
        return runner(inputs)

    def _assemble(self, context: StageContext) -> None:
        assemble = getattr(self.model, ASSEMBLY, None)
        fields = self._fields(context)
        context[_PREDICTIONS] = assemble(fields) if assemble else fields

    def _fields(self, context: StageContext) -> Any:
        return context[FIELDS]

    def _inputs_of(self, sample: Mapping[str, Any]) -> Sample:
        return model_inputs(sample)

    def _replay(self, inputs: Sample) -> _Progress | None:
        """Run the capturable steps as a CUDA graph. None if there is no graph for this frame."""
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
            # Keep only what `finish` reads, so that the graphs of other buckets can reuse the other entries' memory.
            needed = [_PREDICTIONS, *self._capacities.count_names, *self._carried.names]
            context = StageContext({name: context[name] for name in needed})
        return _Progress(context, self._capturable)

    def _find_blocker(self, recording: Recording[_Progress]) -> bool:
        """End the captured part before the first step that cannot be recorded. Returns whether to record the rest."""

        def inspect(inputs: Tensors) -> None:
            context = StageContext(inputs | self._carried.entries())
            for position, step in enumerate(self.steps[: self._capturable]):
                if reason := self._obstacle(step, context):
                    self._capturable = position
                    self.capture_blocker = f"'{step.name}' {reason}"
                    return

        recording.rehearse(inspect)
        reaches_a_graph = any(step.name in self.runners for step in self.steps[: self._capturable + 1])
        if not (self._capturable and reaches_a_graph):
            self._replayer = None  # nothing worth recording; each engine replays on its own
        return self._replayer is not None

    def _obstacle(self, step: Step, context: StageContext) -> str | None:
        """Why a CUDA graph cannot record the step, if it cannot. The step may be run to find out."""
        if step.name in self.runners and not self.runners[step.name].capturable:
            return "has a backend, a loop or a plugin that a CUDA graph cannot record"
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step.run(context)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        # torch gives this warning no class of its own.
        if any("called a synchronizing" in str(warning.message) for warning in caught or ()):
            return "waits for the device (as .item(), a boolean mask or a copy from the host do)"
        if any(isinstance(leaf, torch.Tensor) and not leaf.is_cuda for leaf in tree_leaves(dict(context))):
            return "leaves a tensor on the host"
        return None
