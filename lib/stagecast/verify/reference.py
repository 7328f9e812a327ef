"""The reference for the whole pipeline: the model's plain forward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from stagecast.model.building import as_predictions, call_forward
from stagecast.model.samples import copied
from stagecast.model.stages import Padded
from stagecast.model.trees import tree_map_only
from stagecast.runtime.backends.pytorch import true_fp32
from stagecast.runtime.backends.runner import Tensors
from stagecast.runtime.pipeline import ASSEMBLY
from stagecast.verify.rounding import Predictor


def named(predictions: Any, names: Sequence[str] = ()) -> dict[str, Any]:
    """Predictions as a mapping. Unnamed ones take `names`, in order, if there are as many."""
    if isinstance(predictions, Mapping):
        return dict(predictions)
    if isinstance(predictions, list) and len(predictions) == 1 and isinstance(predictions[0], Mapping):
        return dict(predictions[0])  # a batch of one, as torchvision's detectors give it
    fields = getattr(predictions, "_fields", None)
    if fields and (not names or set(fields) == set(names)):
        return dict(zip(fields, predictions, strict=True))
    if isinstance(predictions, tuple | list) and len(predictions) == len(names) > 1:
        return dict(zip(names, predictions, strict=True))
    return {names[0] if len(names) == 1 else "predictions": predictions}


def naming(predict: Callable[[Tensors], Any], names: Sequence[str]) -> Predictor:
    return lambda sample: named(predict(sample), names)


def forward_predictor(model: torch.nn.Module, device: torch.device, names: Sequence[str]) -> Predictor:
    """`forward` in true fp32. It does not use the model's stages, so a fault in their glue is not on both sides."""

    def forward(sample: Tensors) -> Any:
        with torch.no_grad(), true_fp32():
            result = call_forward(model, copied(sample, device))
            if not hasattr(model, "build_stages") and not hasattr(model, ASSEMBLY):
                result = as_predictions(result)
            # Many models stop at the raw fields, and leave decoding to assemble_predictions.
            if hasattr(model, ASSEMBLY) and isinstance(result, Mapping) and not set(names) <= result.keys():
                result = getattr(model, ASSEMBLY)(result)
        if isinstance(result, Padded):
            result = result.trimmed()
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), result)

    return naming(forward, names)
