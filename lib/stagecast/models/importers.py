"""Other frameworks' state dicts in our names and layouts. Each public function is a `checkpoint.convert`."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import nn

from stagecast.lidar.sparse.weights import Weights, from_either_spconv

Rule = tuple[str, str | Callable[[re.Match[str]], str]]
_PARTS = ("conv", "norm")
_BRANCH_LAYERS = {"0.conv": 0, "0.bn": 1, "1": 3}
_NECK: Rule = (r"^pts_neck\.(?:de)?blocks\.(\d+)\.([01])\.", lambda m: f"pts_neck.blocks.{m[1]}.{_PARTS[int(m[2])]}.")
_BACKBONE: Rule = (
    r"^pts_backbone\.blocks\.(\d+)\.(\d+)\.(?=\w+$)",  # a flat list of convolution, norm, ReLU
    lambda m: f"pts_backbone.blocks.{m[1]}.{int(m[2]) // 3}.{_PARTS[int(m[2]) % 3]}.",
)
_CENTER_HEAD: list[Rule] = [(r"^pts_bbox_head\.", "bbox_head."), (r"^(bbox_head\..*)\.bn\.", r"\1.norm.")]
_TRANSFUSION: list[Rule] = [
    (r"(encoder_layer\d+)\.(\d+)\.([01])\.", lambda m: f"{m[1]}.{int(m[2]) + int(m[3])}."),
    (r"heatmap_head\.0\.bn\.", "heatmap_head.0.norm."),
    (r"_attn\.attn\.", "_attn."),
    (r"ffn\.layers\.0\.0\.", "ffn.0."),
    (r"ffn\.layers\.1\.", "ffn.2."),
    (r"\.norms\.(\d)\.", lambda m: f".norm{int(m[1]) + 1}."),
    (r"self_posembed\.position_embedding_head", "query_pos_encoding"),
    (r"cross_posembed\.position_embedding_head", "key_pos_encoding"),
    (r"(prediction_heads\.0)\.(\w+)\.(0\.conv|0\.bn|1)\.", lambda m: f"{m[1]}.heads.{m[2]}.{_BRANCH_LAYERS[m[3]]}."),
]


def autoware_ml_centerpoint(weights: Weights, model: nn.Module) -> Weights:
    return _renamed(weights, [_NECK])


def mmdet3d_centerpoint(weights: Weights, model: nn.Module) -> Weights:
    """Also AWML's, which has one task."""
    return _with_transposed_neck(_renamed(weights, [_BACKBONE, _NECK, *_CENTER_HEAD]), model)


def mmdet3d_bevfusion(weights: Weights, model: nn.Module) -> Weights:
    """Also AWML's. Their grid is (x, y, z) and ours (y, x, z), so every kernel is transposed."""
    weights = from_either_spconv(_renamed(weights, [_BACKBONE, _NECK, *_TRANSFUSION]), model)
    weights = _with_transposed_neck(weights, model)
    for key, weight in weights.items():
        if weight.ndim in (4, 5):
            weights[key] = weight.transpose(2, 3) if weight.ndim == 4 else weight.transpose(1, 2)
    for name in ("query", "key"):
        # Their first layer has a bias, which the BatchNorm after it can take as part of its mean.
        prefix = f"bbox_head.decoder.0.{name}_pos_encoding"
        if (mean := f"{prefix}.1.running_mean") in weights and f"{prefix}.0.bias" in weights:
            weights[mean] = weights[mean] - weights.pop(f"{prefix}.0.bias")
    return weights


def _renamed(weights: Weights, rules: Sequence[Rule]) -> Weights:
    for pattern, replacement in rules:
        weights = {re.sub(pattern, replacement, key.removeprefix("module.")): value for key, value in weights.items()}
    return weights


def _with_transposed_neck(weights: Weights, model: nn.Module) -> Weights:
    """At stride 1 their neck has a convolution and ours a transposed one. Its shape alone may not show that."""
    keys = [
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.ConvTranspose2d) and layer.stride == (1, 1)
    ]
    return weights | {key: torch.transpose(weights[key], 0, 1) for key in keys if key in weights}
