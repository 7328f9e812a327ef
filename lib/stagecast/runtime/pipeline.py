"""One stage list, run the same way on every backend."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch
from torch.utils._pytree import tree_leaves

from stagecast.errors import BackendError, DeclarationError, InputError
from stagecast.model.samples import LABELS, model_inputs
from stagecast.model.stages import GraphStage, Padded, Stage, StageContext, TorchStage, graph_stages
from stagecast.runtime.backends.cuda_graphs import Recording, Replayer, buckets_between
from stagecast.runtime.backends.runner import Runner, Tensors
from stagecast.runtime.transfer import copy_on, to_host, without_copy

ASSEMBLY = "assemble_predictions"
# Context entries of the pipeline's own; a space keeps them apart from a model's names.
_FIELDS, _PREDICTIONS = " fields", " predictions"


class Step(NamedTuple):
    name: str
    run: Callable[[StageContext], None]


class _Progress(NamedTuple):
    context: StageContext
    steps_done: int


def _inputs_of(sample: Mapping[str, Any]) -> Tensors:
    if isinstance(sample, Mapping):
        sample = {name: without_copy(value) for name, value in sample.items() if name != LABELS}
    return model_inputs(sample)


def _padded(tensor: torch.Tensor, rows: int, padding: float) -> torch.Tensor:
    result = tensor.new_full((rows, *tensor.shape[1:]), padding)
    result[: len(tensor)] = tensor
    return result


class StagedPipeline:
    """A callable from a sample to predictions, which are fresh tensors on the host.

    With `cuda_graphs`, the stages up to the first that needs the host are replayed as one CUDA graph.
    `capture_blocker` then names that stage, if there is one. Not thread-safe.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        stages: Sequence[Stage],
        runners: Mapping[str, Runner],
        device: torch.device,
        name: str = "model",
        cuda_graphs: bool = False,
    ) -> None:
        self.model, self.stages, self.runners, self.device, self.name = model, stages, runners, device, name
        self._graphs = graph_stages(stages)
        self._limits = [(graph.name, axis, each) for graph in self._graphs for axis, each in graph.capacities.items()]
        self._padding: Mapping[str, float] = getattr(model, "input_padding", {})
        self.capture_blocker: str | None = None
        self._capturable = len(stages) + 1
        self._replayer: Replayer[_Progress] | None = None
        if cuda_graphs and device.type == "cuda":
            self._replayer = Replayer(device, self._padding)

    @property
    def steps(self) -> list[Step]:
        """Made on demand: they refer to the pipeline, which must not be part of a cycle if it is to be freed."""
        if not self._graphs:
            raise BackendError(f"{self.name} has been closed. Load it again.")
        last_graph = next(position for position, stage in enumerate(self.stages) if stage is self._graphs[-1])
        return [
            Step(stage.name, partial(self._run_stage, stage, gives_fields=position >= last_graph))
            for position, stage in enumerate(self.stages)
        ] + [Step(ASSEMBLY, self._assemble)]

    @property
    def graph_count(self) -> int:
        return self._replayer.graph_count if self._replayer else 0

    def __call__(self, sample: Mapping[str, Any]) -> Any:
        inputs = _inputs_of(sample)
        with torch.no_grad(), self._on_device():
            if progress := self._replay(inputs):
                return self.finish(StageContext(progress.context), self.steps[progress.steps_done :])
            steps = self.steps
            return self.finish(self.start(inputs), steps)

    def host_buffer(self, shape: Sequence[int], dtype: npt.DTypeLike = np.float32) -> np.ndarray:
        """An array that the GPU reads directly. Write a frame into it, and pass its first rows in the sample."""
        kind = torch.from_numpy(np.empty(0, dtype)).dtype
        return torch.empty(tuple(shape), dtype=kind, pin_memory=self.device.type == "cuda").numpy()

    def warm_up(self, sample: Mapping[str, Any], headroom: float = 2.0) -> None:
        """Compile, record and allocate now, so that no frame waits for it.

        For a model with `input_padding` that covers every size up to `headroom` times the sample's. Smaller frames
        are then padded to the sample's bucket, since each graph holds device memory of its own.
        """
        inputs, replayer = _inputs_of(sample), self._replayer
        if replayer and inputs and inputs.keys() <= self._padding.keys():
            rows = max(len(tensor) for tensor in inputs.values())
            replayer.pads_further = False
            # Largest first, so that the smaller graphs fit into its working memory.
            for bucket in reversed(buckets_between(rows, int(rows * headroom))):
                padded = {name: _padded(each, bucket, self._padding[name]) for name, each in inputs.items()}
                with torch.no_grad(), self._on_device():
                    self._replay(padded)
            replayer.pads_further = True
        for _ in range(2):  # other shapes are recorded when they come again
            self(inputs)

    def close(self) -> None:
        """Give back the device memory of the engines, graphs and model, unless something else refers to them."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._replayer = None
        self.model, self.stages, self.runners, self._graphs = torch.nn.Module(), (), {}, []
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, inputs: Tensors) -> StageContext:
        # Copies, so that glue which works in place leaves the caller's sample alone.
        return StageContext({name: copy_on(self.device, tensor) for name, tensor in inputs.items()})

    def finish(self, context: StageContext, steps: Sequence[Step]) -> Any:
        """Run these steps, then bring the predictions and the true counts to the host in one wait."""
        for step in steps:
            step.run(context)
        predictions, counts = to_host((context[_PREDICTIONS], self._counts(context)), self.device)
        self._check_counts(counts)
        return predictions.trimmed() if isinstance(predictions, Padded) else predictions

    def check_limits(self, last_graph: GraphStage, context: StageContext) -> None:
        """The checks of capacity that are left for a frame that stops before the last graph."""
        self._check_sizes(last_graph, context)
        self._check_counts(self._counts(context))

    def _on_device(self) -> torch.cuda.device:
        return torch.cuda.device(self.device.index if self.device.type == "cuda" else -1)

    def _counts(self, context: StageContext) -> list[Any]:
        return [context[limit.count] if limit.count else 0 for _, _, limit in self._limits]

    def _check_counts(self, counts: Sequence[Any]) -> None:
        for (stage, axis, capacity), count in zip(self._limits, counts, strict=True):
            size = int(count)
            if size < 0:  # how glue on the device refuses indices without a wait of its own
                raise InputError(
                    f"{self.name}/{stage}: {-size:,} of this frame's indices on axis '{axis}' lie outside the grid. "
                    "Drop them in the stage that makes them."
                )
            self._check_capacity(stage, axis, capacity.limit, size)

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
            context[_FIELDS] = context.get(_FIELDS, {}) | {keys.get(name, name): v for name, v in written.items()}

    def _run_graph(self, stage: GraphStage, context: StageContext) -> Tensors:
        self._check_sizes(stage, context)
        return self.runners[stage.name]({name: context[name] for name in stage.inputs})

    def _check_sizes(self, stage: GraphStage, context: StageContext) -> None:
        for name in stage.inputs:
            for position, axis in stage.onnx_dynamic_axes.get(name, {}).items():
                if axis in stage.capacities:
                    self._check_capacity(stage.name, axis, stage.capacities[axis].limit, context[name].shape[position])

    def _assemble(self, context: StageContext) -> None:
        assemble = getattr(self.model, ASSEMBLY, None)
        context[_PREDICTIONS] = assemble(context[_FIELDS]) if assemble else context[_FIELDS]

    def _check_capacity(self, stage: str, axis: str, limit: int, size: int) -> None:
        if size > limit:
            raise InputError(
                f"{self.name}/{stage}: this frame has {size:,} on axis '{axis}'; the model's capacity is "
                f"{limit:,}. Raise that limit in the model's arguments, and deploy again."
            )

    def _replay(self, inputs: Tensors) -> _Progress | None:
        try:
            return self._replayer(self._run_capturable, inputs, self._find_blocker) if self._replayer else None
        except InputError:
            return None  # the bucket is too large for an engine; the frame itself may fit

    def _run_capturable(self, inputs: Tensors) -> _Progress:
        context = StageContext(inputs)
        for step in self.steps[: self._capturable]:
            step.run(context)
        if self._capturable == len(self.steps):
            # What is not kept here, the graphs of other buckets can reuse.
            needed = [_PREDICTIONS, *(limit.count for _, _, limit in self._limits if limit.count)]
            context = StageContext({name: context[name] for name in needed})
        return _Progress(context, self._capturable)

    def _find_blocker(self, recording: Recording[_Progress]) -> bool:
        """Shorten the captured part to end before the first step that waits for the device."""

        def inspect(inputs: Tensors) -> None:
            context = StageContext(inputs)
            for position, step in enumerate(self.steps[: self._capturable]):
                if reason := self._obstacle(step, context):
                    self._capturable, self.capture_blocker = position, f"'{step.name}' {reason}"
                    return

        recording.rehearse(inspect)
        if not any(step.name in self.runners for step in self.steps[: self._capturable]):
            self._replayer = None  # nothing worth recording; each engine replays on its own
        return self._replayer is not None

    def _obstacle(self, step: Step, context: StageContext) -> str | None:
        if step.name in self.runners and not self.runners[step.name].capturable:
            return "runs on a backend that a CUDA graph cannot record"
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
