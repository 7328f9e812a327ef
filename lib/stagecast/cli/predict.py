"""`stagecast predict`: frames through a deployed variant, to files and pictures."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stagecast.cli.recordings import BAG, Recording, open_recordings
from stagecast.errors import DataError, InputError, StagecastError
from stagecast.model.building import build_model
from stagecast.model.config import ModelConfig
from stagecast.model.frames import notes_of, origin_of
from stagecast.model.project import read_model
from stagecast.model.samples import Sample, model_inputs
from stagecast.model.split import Part
from stagecast.model.stages import Backend
from stagecast.report.templating import render
from stagecast.runtime.backends.gpus import visible_gpus
from stagecast.runtime.loading import load
from stagecast.runtime.paths import ModelPaths
from stagecast.runtime.pipeline import StagedPipeline
from stagecast.verify.reference import named
from stagecast.verify.task import Task, build_task, recognized_task
from stagecast.workflow.ledger import Ledger
from stagecast.workflow.paths import PROJECT, Work
from stagecast.workflow.planned import listed_frames


def predict(
    model: str,
    paths: Sequence[Path],
    precision: str | None,
    backend: str | None,
    output: Path | None,
    reading: Mapping[str, Any] | None = None,
) -> Iterator[str]:
    """`reading` holds reader options that take precedence over config's."""
    config = read_model(Path(), model)
    source = config.data.verify or config.data.all
    assert source  # config has one or the other
    precision = precision or ("fp16" if "fp16" in config.precisions else config.precisions[0])
    variant = ModelPaths(model).folder / precision
    pipeline = load(variant, backend or (Backend.TENSORRT if visible_gpus() else Backend.ONNX))
    output = output or variant / "predictions"
    with _keys_as_options():
        recordings = open_recordings(paths or listed_frames(Work(model).frames("verify")), source, reading or {})
    if output.resolve() in {each.folder.resolve() for each in recordings}:
        raise DataError(f"--output {output} holds frames, which predictions could replace. Choose another folder.")
    yield from (f"{stage}: {runner.executed_by}" for stage, runner in pipeline.runners.items())
    predictor = _Predictor(config, pipeline, output)
    for recording in recordings:
        yield from (f"{recording.path}: {note}" for note in notes_of(recording.frames))
        yield from predictor.run(recording)
    yield f"wrote {output}"


class _Predictor:
    def __init__(self, config: ModelConfig, pipeline: StagedPipeline, output: Path) -> None:
        self._config = config
        self._pipeline = pipeline
        self._output = output
        self._ledger = Ledger(output)
        # The task reads the model's classes, and a pipeline of one graph has no model.
        self._model = build_model(config.model, PROJECT) if type(pipeline.model) is torch.nn.Module else pipeline.model

    def run(self, recording: Recording) -> Iterator[str]:
        frames: Any = recording.frames
        markers = None
        marker_file = self._output / f"{recording.name}.markers.mcap"
        scene_starts = set()
        if self._config.data.sequence:
            scene_starts = {run[0] for run in Part(frames, list(range(len(frames)))).runs()}
        with ExitStack() as stack:
            for index, name in enumerate(recording.names()):
                if index in scene_starts:
                    self._pipeline.reset()
                with _keys_as_options():
                    sample = frames[index]
                origin = origin_of(frames, index)
                with _naming_frame(origin):
                    task, inputs, predictions = self._predict(sample)
                    summary = self._write(task, inputs, predictions, name)
                if recording.kind == BAG and index == 0:
                    markers = self._open_markers(stack, task, marker_file)
                if markers:
                    markers.add(frames.leading(index), task, inputs, predictions)
                yield f"{origin}: {summary}"
        if markers and markers.unmarked:
            yield f"{markers.unmarked} frames have no markers: their predictions cannot be placed in the recording"
        if recording.kind == BAG:
            yield f"wrote {marker_file}" if markers else "no markers: there are none for this model's task"

    def _predict(self, sample: Sample) -> tuple[Task, Sample, dict[str, Any]]:
        predictions = named(self._pipeline(sample))
        inputs = model_inputs(sample)
        choice = self._config.task or recognized_task(inputs, predictions, PROJECT)
        return build_task(choice, self._model, PROJECT), inputs, predictions

    def _open_markers(self, stack: ExitStack, task: Task, path: Path) -> Any:
        from stagecast.lidar.bags.markers import MARKED_TASKS, writing_markers  # it needs the `rosbag` extra

        if not isinstance(task, MARKED_TASKS):
            return None
        self._ledger.require(path)  # a file that is in the way should stop us now, and not after the last frame
        partial = stack.enter_context(self._ledger.replacing(path))
        return stack.enter_context(writing_markers(partial))

    def _write(self, task: Task, sample: Sample, predictions: dict[str, Any], name: str) -> str:
        if (rows := task.listing(predictions)) is not None:
            self._ledger.write_text(self._output / f"{name}.json", json.dumps(rows, indent=1) + "\n")
            summary = f"{len(rows)} boxes"
        else:
            arrays = {key: _array(value) for key, value in predictions.items()}
            with self._ledger.replacing(self._output / f"{name}.npz") as partial, partial.open("wb") as stream:
                np.savez(stream, **arrays)
            summary = ", ".join(f"{key} {list(array.shape)}" for key, array in arrays.items())
        if picture := task.draw(sample, predictions):
            picture.caption = name
            self._ledger.write_text(self._output / f"{name}.svg", render("picture.svg", picture=picture))
        return summary


@contextmanager
def _keys_as_options() -> Iterator[None]:
    """A reader's errors name keys of config. Here the user gave command-line options, so name those."""
    try:
        yield
    except DataError as error:
        message = re.sub(r"data\.(?:args\.)?(columns|intensity_max|topic|sweeps)\b", r"--\1", str(error))
        message = re.sub(r"data\.args\.(\w+)", r"--arg \1", message).replace("--intensity_max", "--intensity-max")
        raise DataError(message.removeprefix("data.path: ").replace("data.path", "the command")) from None


@contextmanager
def _naming_frame(origin: str) -> Iterator[None]:
    """Puts the frame's origin in front of an error about its content."""
    try:
        yield
    except (DataError, InputError) as error:
        raise type(error)(f"{origin}: {error}") from None
    except OSError as error:
        raise StagecastError(f"{error.filename}: {error.strerror}. Choose another folder with --output.") from error


def _array(value: Any) -> Any:
    tensor = torch.as_tensor(value)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
