"""Sparse weights as spconv 1 stored them, [k, k, k, in, out], and as spconv 2 does, [out, k, k, k, in].

Each public function is a `checkpoint.convert`: it takes the checkpoint's weights and the model, and returns the
weights in spconv 2's layout, which is ours.
"""

import torch
from torch import nn

from stagecast.errors import CheckpointError

Weights = dict[str, torch.Tensor]


def _shapes(weights: Weights, model: nn.Module) -> dict[str, tuple[int, ...]]:
    """The shape that the model wants for each of its sparse weights that the checkpoint has."""
    shapes = {}
    for name, module in model.named_modules():
        key = f"{name}.weight".lstrip(".")
        if hasattr(module, "indice_key") and key in weights:  # our layers and spconv's both have it
            shapes[key] = tuple(module.get_parameter("weight").shape)
    return shapes


def from_spconv2(weights: Weights, model: nn.Module) -> Weights:
    """Change nothing. Naming it in config says that spconv 2 wrote the weights."""
    return weights


def from_spconv1(weights: Weights, model: nn.Module) -> Weights:
    """Move the output channels of each sparse weight to the front."""
    return weights | {key: weights[key].movedim(-1, 0) for key in _shapes(weights, model)}


def from_either_spconv(weights: Weights, model: nn.Module) -> Weights:
    """Tell the layout by the shapes. Raises `CheckpointError` if they fit both."""
    shapes = _shapes(weights, model)
    fits_spconv1 = all(weights[key].movedim(-1, 0).shape == shape for key, shape in shapes.items())
    fits_spconv2 = all(weights[key].shape == shape for key, shape in shapes.items())
    if shapes and fits_spconv1 and fits_spconv2:
        raise CheckpointError(
            "the sparse weights' shapes fit both spconv 1 and spconv 2. Which wrote them? Set checkpoint.convert "
            f"to {__name__}:from_spconv1 or {__name__}:from_spconv2."
        )
    return from_spconv1(weights, model) if fits_spconv1 else weights
