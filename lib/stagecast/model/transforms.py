"""From a reader's frame to the model's inputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from stagecast.errors import ConfigError, DataError, describe
from stagecast.model import import_paths
from stagecast.model.coco import IMAGE_SIZE
from stagecast.model.config import Transform
from stagecast.model.frames import Frame, View, origin_of
from stagecast.model.images import as_batch, resized_size
from stagecast.model.labels import LABELS


def build_transform(transform: Transform, project: Path) -> Callable[..., Any]:
    """The function that is applied to each frame.

    Config's target is either that function, or a factory of it. A class is a factory, and so is a function that needs
    no argument beyond config's `args`.
    """
    target = import_paths.resolve(transform.target, project)
    if not callable(target):
        raise ConfigError(f"data.transform: '{transform.target}' is a {type(target).__name__}. Name a callable.")
    parameters = _parameters(target)
    has_all_it_needs = all(name in transform.args for name, each in parameters.items() if _is_required(each))
    # With no `args`, a function whose parameters are all optional is taken for the transform itself.
    is_factory = inspect.isclass(target) or not parameters or (has_all_it_needs and bool(transform.args))
    if not is_factory:
        return partial(target, **transform.args) if transform.args else target
    made = import_paths.call(transform.target, transform.args, project)
    if not callable(made):
        raise ConfigError(f"data.transform: '{transform.target}' gave a {type(made).__name__}; expected a callable.")
    return made


class Transformed(View):
    """Frames with the transform applied, if there is one. Any Pillow images that remain become tensors."""

    def __init__(self, frames: Sequence[Any], transform: Callable[..., Any] | None) -> None:
        super().__init__(frames)
        self._transform = transform

    def frame(self, index: int) -> Frame:
        frame = self.frames[index]
        try:
            sample = _apply(self._transform, frame) if self._transform else frame
            sample = {name: _as_tensor(value) for name, value in sample.items()}
            if isinstance(frame, Mapping) and LABELS in frame and LABELS not in sample:
                sample[LABELS] = _resized_labels(frame, sample)
        except DataError as error:
            raise DataError(f"{origin_of(self.frames, index)}: {error}") from error
        return sample


def _apply(transform: Callable[..., Any], frame: Any) -> Mapping[str, Any]:
    """Entries go to the parameters of their names. If none does, the first entry is the first argument."""
    entries = frame if isinstance(frame, Mapping) else {"input": frame}
    parameters = _parameters(transform)
    first = next(name for name in entries if name != LABELS)
    named = {name: value for name, value in entries.items() if name in parameters}
    positional = [] if named.keys() - {LABELS} else [entries[first]]
    if LABELS in parameters and _is_required(parameters[LABELS]):
        named.setdefault(LABELS, None)
    try:
        result = transform(*positional, **named)
    except Exception as error:  # it is the user's
        raise DataError(f"data.transform failed on a frame of ({', '.join(entries)}): {describe(error)}") from error
    if hasattr(result, "convert_to_tensors"):  # a processor of `transformers` gives lists otherwise
        return result.convert_to_tensors("pt")
    if isinstance(result, Mapping):
        return {name: value for name, value in result.items() if name != LABELS or value is not None}
    if not isinstance(result, torch.Tensor | np.ndarray | Image.Image):
        raise DataError(f"data.transform gave a {type(result).__name__}; expected {{name: tensor}}, or one tensor.")
    name = first if positional else next(name for name in named if name != LABELS)
    lacks_batch_axis = isinstance(entries[name], Image.Image) and getattr(result, "ndim", None) == 3
    return {name: result[None] if lacks_batch_axis else result}  # type: ignore[index]


def _as_tensor(value: Any) -> Any:
    images = value if isinstance(value, list) else [value]
    return as_batch(images) if images and all(isinstance(each, Image.Image) for each in images) else value


def _resized_labels(frame: Mapping[str, Any], sample: Frame) -> Any:
    """The frame's labels, with boxes in the pixels of the model's input."""
    labels = frame[LABELS]
    if not isinstance(labels, Mapping) or IMAGE_SIZE not in labels:
        return labels
    inputs = {name: torch.as_tensor(value) for name, value in sample.items() if hasattr(value, "ndim")}
    size = resized_size(frame["image"], inputs)
    if size is None:
        raise DataError(
            "data.transform does more than resize the image, so its boxes cannot follow. Have it take and "
            f"return `{LABELS}`, or leave out data.annotations."
        )
    scale = torch.tensor(size) / labels[IMAGE_SIZE]
    return {**labels, "boxes": labels["boxes"] * scale.repeat(2), IMAGE_SIZE: torch.tensor(size)}


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).parameters


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic
