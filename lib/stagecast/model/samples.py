"""Samples from a configured source, and on disk."""

from __future__ import annotations

import json
import pickle
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from stagecast.atomic import replacing
from stagecast.errors import DataError
from stagecast.model import extensions, import_paths
from stagecast.model.checkpoints import save_tensors
from stagecast.model.config import Source
from stagecast.model.frames import FrameFiles
from stagecast.model.labels import LABELS, Relabelled, is_matched_by_name
from stagecast.model.nesting import NotData, flatten, map_tensors, rebuild
from stagecast.model.stored import located
from stagecast.model.transforms import Transformed, build_transform
from stagecast.model.trees import tree_map_only

Sample = dict[str, Any]
NEST_KEY = "stagecast.nest.v1"  # in the metadata of a sample's file


def open_source(source: Source, project: Path, classes: Sequence[str] = ()) -> Sequence[Any]:
    """`classes` are the model's. Where the source names its labels too, they are matched by name."""
    if source.target:
        torch.manual_seed(0)  # a target that draws random samples gives the same ones each run
        frames = import_paths.call(source.target, located(source.target, source.args, project), project)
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
        transform = build_transform(source.transform, project) if source.transform else None
        sequence = Transformed(sequence, transform)
    if hasattr(frames, "label_names") and is_matched_by_name(frames.label_names, classes):
        return Relabelled(sequence, frames.label_names, classes)
    return sequence


def open_files(source: Source, project: Path) -> Any:
    """The reader of a source with a `format`. Its frames are not yet transformed."""
    extensions.require_library(str(source.format))
    named = source.model_dump(include={"path", "annotations"}, exclude_none=True)
    paths = {key: project / Path(name).expanduser() for key, name in named.items()}
    reader = extensions.readers()[str(source.format)]
    return import_paths.call(reader, paths | source.reader_options() | source.args, project)


def model_inputs(sample: Any) -> Sample:
    """A sample without its labels. Arrays become tensors at any depth, and numbers only at the top level."""
    if not isinstance(sample, Mapping):
        raise DataError(f"a sample is a {type(sample).__name__}; expected a mapping {{name: tensor}}.")
    return {
        name: torch.tensor(value) if type(value) in (int, float) else _with_tensors(value)
        for name, value in sample.items()
        if name != LABELS
    }


def _with_tensors(value: Any) -> Any:
    if isinstance(value, np.str_):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return _without_copy(np.asarray(value))
    if isinstance(value, Mapping):
        return {key: _with_tensors(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_tensors, value))
    return value


def _without_copy(array: np.ndarray) -> torch.Tensor:
    """A tensor on the same memory, where torch can express it. The caller must not write to it."""
    if not array.dtype.isnative or any(step < 0 or step % array.itemsize for step in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def copied(sample: Mapping[str, Any], device: torch.device | str | None = None) -> Sample:
    """A copy of a sample or of predictions, with tensors of its own that the caller may write to."""
    return map_tensors(lambda tensor: tensor.to(device or tensor.device, copy=True), dict(sample))


def save_sample(path: Path, sample: Mapping[str, Any]) -> list[Path]:
    """Returns the files that it wrote."""
    try:
        nest, leaves = flatten(model_inputs(sample))
    except NotData as error:
        raise DataError(
            f"sample entry {error}; expected tensors, arrays, numbers and text, in lists and dicts. "
            f"What the model does not read belongs under '{LABELS}'."
        ) from None
    tensors = dict(leaves)
    if len(tensors) < len(leaves):
        raise DataError("two of a sample's tensors have the same path, since a name holds a dot. Rename that entry.")
    save_tensors(path, tensors, {NEST_KEY: json.dumps([nest, list(tensors)])})
    if LABELS not in sample:
        return [path]
    labels = tree_map_only((np.ndarray, np.generic), _without_numpy, sample[LABELS])
    label_file = path.with_suffix(".labels")
    # Given a path, torch would write the temporary name into the file, and equal labels would get different hashes.
    with replacing(label_file) as partial, partial.open("wb") as stream:
        torch.save(labels, stream)
    return [path, label_file]


def _without_numpy(array: Any) -> Any:
    """torch's safe loader takes no NumPy values."""
    is_numeric = array.dtype.kind in "biuf"
    return torch.tensor(array) if is_numeric else array.tolist()


def load_sample(path: Path, has_labels: bool = True) -> Sample:
    sample: Sample = safetensors.torch.load_file(path)
    with safetensors.safe_open(path, "pt") as file:
        if described := (file.metadata() or {}).get(NEST_KEY):
            nest, names = json.loads(described)
            sample = rebuild(nest, (sample[name] for name in names))
    label_file = path.with_suffix(".labels")
    if has_labels and label_file.exists():
        try:
            sample[LABELS] = torch.load(label_file, weights_only=True)
        except pickle.UnpicklingError:
            raise DataError(f"'{LABELS}' may hold tensors, arrays, numbers and text, in lists and dicts.") from None
    return sample


def sample_file(folder: Path, number: int) -> Path:
    return folder / f"{number:05}.safetensors"


class StoredSamples(FrameFiles):
    """The samples that `stagecast.deploy` wrote."""

    def __init__(self, path: Path, count: int) -> None:
        self.files = [sample_file(path, number) for number in range(count)]

    def frame(self, index: int) -> Sample:
        return load_sample(self.files[index])
