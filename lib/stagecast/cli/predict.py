"""`stagecast predict`: frames through a deployed variant, to files and pictures."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stagecast.errors import DataError, InputError, choices
from stagecast.model.config import ModelConfig, Source
from stagecast.model.project import parse, read_model
from stagecast.model.samples import Sample, load_sample, model_inputs, open_source
from stagecast.model.stages import Backend
from stagecast.report.templating import render
from stagecast.runtime.backends.gpus import visible_gpus
from stagecast.runtime.loading import load
from stagecast.runtime.paths import ModelPaths
from stagecast.verify.reference import named
from stagecast.verify.task import Task, build_task, recognized_task
from stagecast.workflow.ledger import Ledger
from stagecast.workflow.paths import PROJECT, Work
from stagecast.workflow.planned import listed_frames

POINT_FORMATS = ("bin", "pcd", "npy", "npz")
SAMPLE_FORMAT = "safetensors"


def predict(
    model: str,
    paths: Sequence[Path],
    precision: str | None,
    backend: str | None,
    output: Path | None,
    reading: Mapping[str, Any] | None = None,
) -> Iterator[str]:
    """`reading` holds reader options that take precedence over config's."""
    config, results = read_model(Path(), model), ModelPaths(model)
    files = _files(paths) if paths else listed_frames(Work(model).frames("verify"))
    precision = precision or ("fp16" if "fp16" in config.precisions else config.precisions[0])
    pipeline = load(results.folder / precision, backend or (Backend.TENSORRT if visible_gpus() else Backend.ONNX))
    output = output or results.folder / precision / "predictions"
    if any(file.parent.resolve() == output.resolve() for file in files):
        raise DataError(f"--output {output} holds frames, which predictions could replace. Choose another folder.")
    ledger = Ledger(output)
    yield from (f"{stage}: {runner.executed_by}" for stage, runner in pipeline.runners.items())
    for file in files:
        try:
            predictions = named(pipeline(sample := _read(file, config, reading or {})))
        except DataError as error:
            raise DataError(re.sub(r"data\.(columns|intensity_max)", _as_option, str(error))) from None
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        inputs = model_inputs(sample)
        task = build_task(config.task or recognized_task(inputs, predictions, PROJECT), pipeline.model, PROJECT)
        try:
            yield f"{file}: {_write(task, inputs, predictions, ledger, output / file.name)}"
        except DataError as error:
            raise DataError(f"{file}: {error}") from None
    yield f"wrote {output}"


def _as_option(key: re.Match[str]) -> str:
    return f"--{key[1].replace('_', '-')}"


def _files(paths: Sequence[Path]) -> list[Path]:
    files, suffixes = [], [f".{name}" for name in (*POINT_FORMATS, SAMPLE_FORMAT)]
    for path in paths:
        if not path.exists():
            raise DataError(f"{path} does not exist.")
        listed = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
        if not (found := [each for each in listed if each.suffix.lower() in suffixes]):
            raise DataError(f"{path} is no frame, and holds none. {choices(path.suffix, suffixes)}")
        files += found
    files = list(dict.fromkeys(files))
    if twins := [stem for stem, count in Counter(file.stem for file in files).items() if count > 1]:
        raise DataError(f"two frames are named '{twins[0]}', so their predictions would be too. Give them in two runs.")
    return files


def _read(file: Path, config: ModelConfig, reading: Mapping[str, Any]) -> Sample:
    """Files are taken to hold the columns that the model's own data does."""
    kind, source = file.suffix[1:].lower(), config.data.verify or config.data.all
    if kind == SAMPLE_FORMAT:
        return load_sample(file)
    options = source.reader_options() if source else {}
    if source and source.format == "kitti" and kind == "bin":
        options = {"columns": ["x", "y", "z", "intensity"], "intensity_max": 1} | options
    elif not source or source.format != kind:
        options = {key: value for key, value in options.items() if key == "features"}
    return dict(
        open_source(parse(Source, {"format": kind, "path": str(file), **options, **reading}, "predict"), Path())[0]
    )


def _write(task: Task, sample: Sample, predictions: dict[str, Any], ledger: Ledger, path: Path) -> str:
    """The files differ from `path` in their suffixes."""
    if (rows := task.listing(predictions)) is not None:
        ledger.write_text(path.with_suffix(".json"), json.dumps(rows, indent=1) + "\n")
        summary = f"{len(rows)} boxes"
    else:
        with ledger.replacing(path.with_suffix(".npz")) as partial, partial.open("wb") as stream:
            np.savez(stream, **{name: _array(value) for name, value in predictions.items()})
        summary = ", ".join(f"{name} {list(_array(value).shape)}" for name, value in predictions.items())
    if picture := task.draw(sample, predictions):
        picture.caption = path.stem
        ledger.write_text(path.with_suffix(".svg"), render("picture.svg", picture=picture))
    return summary


def _array(value: Any) -> Any:
    tensor = torch.as_tensor(value)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
