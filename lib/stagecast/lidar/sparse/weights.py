"""Sparse weights as spconv 1 stored them, [k, k, k, in, out], and as spconv 2 does, [out, k, k, k, in].

Each function is a `checkpoint.convert`.
"""

import torch
from torch import nn

from stagecast.errors import CheckpointError

Weights = dict[str, torch.Tensor]


def _shapes(weights: Weights, model: nn.Module) -> dict[str, tuple[int, ...]]:
    sparse = {f"{name}.weight".lstrip("."): each for name, each in model.named_modules() if hasattr(each, "indice_key")}
    return {key: tuple(each.get_parameter("weight").shape) for key, each in sparse.items() if key in weights}


def from_spconv2(weights: Weights, model: nn.Module) -> Weights:
    return weights


def from_spconv1(weights: Weights, model: nn.Module) -> Weights:
    return weights | {key: weights[key].movedim(-1, 0) for key in _shapes(weights, model)}


def from_either_spconv(weights: Weights, model: nn.Module) -> Weights:
    shapes = _shapes(weights, model)
    fits_first = all(weights[key].movedim(-1, 0).shape == shape for key, shape in shapes.items())
    if shapes and fits_first and all(weights[key].shape == shape for key, shape in shapes.items()):
        raise CheckpointError(
            "the sparse weights' shapes fit both spconv 1 and spconv 2. Which wrote them? Set checkpoint.convert "
            f"to {__name__}:from_spconv1 or {__name__}:from_spconv2."
        )
    return from_spconv1(weights, model) if fits_first else weights
