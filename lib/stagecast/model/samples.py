"""Samples from a configured source, and on disk."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch.utils._pytree import tree_map_only

from stagecast.atomic import replacing
from stagecast.errors import DataError
from stagecast.model import extensions, import_paths
from stagecast.model.checkpoints import save_tensors
from stagecast.model.config import Source
from stagecast.model.labels import LABELS, Relabelled
from stagecast.model.transforms import Transformed, build_transform

Sample = dict[str, Any]


def open_source(source: Source, project: Path, classes: Sequence[str] = ()) -> Sequence[Any]:
    """`classes` are the model's. Where the source names its labels too, they are matched by name."""
    if source.target:
        torch.manual_seed(0)  # a target that draws random samples gives the same ones each run
        frames = import_paths.call(source.target, source.args, project)
    else:
        frames = open_files(source, project)
    is_indexed = hasattr(frames, "__len__") and hasattr(frames, "__getitem__")
    if isinstance(frames, Mapping | torch.Tensor) or not (is_indexed or isinstance(frames, Iterable)):
        raise DataError(
            f"data: '{source.target}' gave a {type(frames).__name__}; expected a sequence of "
            "{name: tensor} samples, such as a list or a Dataset."
        )
    sequence: Any = frames if is_indexed else list(frames)
    if len(sequence) == 0:
        raise DataError(f"data: '{source.target}' gave no samples. At least one is needed.")
    if source.format or source.transform:
        sequence = Transformed(sequence, build_transform(source.transform, project) if source.transform else None)
    if classes and hasattr(frames, "label_names"):
        return Relabelled(sequence, frames.label_names, classes)
    return sequence


def open_files(source: Source, project: Path) -> Any:
    """The reader of a source with a `format`. Its frames are not yet transformed."""
    extensions.require_library(str(source.format))
    named = source.model_dump(include={"path", "annotations"}, exclude_none=True)
    paths = {key: project / Path(name).expanduser() for key, name in named.items()}
    reader = extensions.readers()[str(source.format)]
    return import_paths.call(reader, paths | source.reader_options() | source.args, project)


def model_inputs(sample: Any) -> dict[str, torch.Tensor]:
    """A sample's tensors, without its labels."""
    if not isinstance(sample, Mapping):
        raise DataError(f"a sample is a {type(sample).__name__}; expected a mapping {{name: tensor}}.")
    inputs = {}
    for name, value in sample.items():
        if name == LABELS:
            continue
        if isinstance(value, np.ndarray | np.generic | int | float):
            value = torch.tensor(value)
        if not isinstance(value, torch.Tensor):
            raise DataError(
                f"sample entry '{name}' is a {type(value).__name__}; expected a tensor. "
                f"What the model does not read belongs under '{LABELS}'."
            )
        inputs[name] = value
    return inputs


def save_sample(path: Path, sample: Sample) -> list[Path]:
    """Returns the files that it wrote."""
    save_tensors(path, model_inputs(sample))
    if LABELS not in sample:
        return [path]
    labels = tree_map_only(
        (np.ndarray, np.generic),
        lambda array: torch.tensor(array) if array.dtype.kind in "biuf" else array.tolist(),
        sample[LABELS],
    )
    # Through a stream, since a file's name would go into its bytes.
    with replacing(path.with_suffix(".labels")) as partial, partial.open("wb") as stream:
        torch.save(labels, stream)
    return [path, path.with_suffix(".labels")]


def load_sample(path: Path, has_labels: bool = True) -> Sample:
    sample: Sample = safetensors.torch.load_file(path)
    if has_labels and (labels := path.with_suffix(".labels")).exists():
        try:
            sample[LABELS] = torch.load(labels, weights_only=True)
        except pickle.UnpicklingError:
            raise DataError(f"'{LABELS}' may hold tensors, arrays, numbers and text, in lists and dicts.") from None
    return sample
