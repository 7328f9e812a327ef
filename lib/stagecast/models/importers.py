"""Other frameworks' state dicts in our names and layouts. Each public function is a `checkpoint.convert`.

Each refuses a model whose arguments the weights contradict.
"""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import nn

from stagecast.errors import CheckpointError
from stagecast.lidar.sparse.weights import Weights, from_either_spconv
from stagecast.models import trained_arguments
from stagecast.models.bevfusion import BEVFusion
from stagecast.models.centerpoint import CenterPoint
from stagecast.models.ptv3 import PTv3

Model = TypeVar("Model", bound=nn.Module)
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
_AUTOWARE_ML_TRANSFUSION: list[Rule] = [
    (r"^lidar_feature_extractor\.", ""),  # a second name for the same layers
    (r"_pos_encoding\.proj\.", "_pos_encoding."),
    (r"\.ffn\.3\.", ".ffn.2."),
]
_AWML_ENCODING = ("aug_features_min_values", "aug_features_max_values", "exponents")
_POINTCEPT: list[Rule] = [  # to autoware-ml's names
    (r"^backbone\.embedding\.stem\.(conv|norm)\.", lambda m: f"encoder.embedding.stem.{_PARTS.index(m[1])}."),
    (r"^backbone\.enc\.", "encoder.enc."),
    (r"^backbone\.dec\.", "seg3d_head.dec."),
    (r"^seg_head\.", "seg3d_head.classifier."),
]
_CPE = ("conv", "conv_projection", "conv_norm")
_PTV3: list[Rule] = [
    (r"\.embedding\.stem\.", ".stem."),
    (r"\.enc\.enc(\d+)\.down\.proj\.", lambda m: f".down.{int(m[1]) - 1}.projection."),
    (r"\.enc\.enc(\d+)\.down\.norm\.0\.", lambda m: f".down.{int(m[1]) - 1}.norm."),
    (r"\.dec\.dec(\d+)\.up\.proj\.", r".up.\1."),
    (r"\.dec\.dec(\d+)\.up\.proj_skip\.", r".skip.\1."),
    (r"\.(?:enc\.enc|dec\.dec)(\d+)\.block(\d+)\.", r".blocks.\1.\2."),
    (r"\.cpe\.([012])\.", lambda m: f".{_CPE[int(m[1])]}."),
    (r"\.(norm[12])\.0\.", r".\1."),
    (r"\.attn\.proj\.", ".projection."),
    (r"\.(?:attn|mlp\.0)\.(qkv|fc[12])\.", r".\1."),
]
_NOT_IN_PTV3 = {
    r"\.rpe\.": "tables of relative positions (enable_rpe)",
    r"\.norm\.\d+\.\w+$": "a norm for each dataset (PDNorm)",
}


def autoware_ml_centerpoint(weights: Weights, model: nn.Module) -> Weights:
    weights = _renamed(weights, [_NECK])
    trained_arguments.require(trained_arguments.centerpoint_lines(weights, _expected(model, CenterPoint)))
    return weights


def mmdet3d_centerpoint(weights: Weights, model: nn.Module) -> Weights:
    """Also AWML's, which has one task."""
    weights = _renamed(weights, [_BACKBONE, _NECK, *_CENTER_HEAD])
    trained_arguments.require(trained_arguments.centerpoint_lines(weights, _expected(model, CenterPoint)))
    return _with_transposed_neck(weights, model)


def autoware_ml_bevfusion(weights: Weights, model: nn.Module) -> Weights:
    model, weights = _expected(model, BEVFusion), _renamed(weights, _AUTOWARE_ML_TRANSFUSION)
    trained_arguments.require(
        trained_arguments.bevfusion_lines(weights, model) + trained_arguments.encoding_lines(weights, model)
    )
    # Their position encodings are Linear layers, and ours convolve with a kernel of 1.
    linear = {key: value for key, value in weights.items() if "_pos_encoding." in key and value.ndim == 2}
    return weights | {key: value[:, :, None] for key, value in linear.items()}


def mmdet3d_bevfusion(weights: Weights, model: nn.Module) -> Weights:
    """Also AWML's. Their grid is (x, y, z) and ours (y, x, z), so every kernel is transposed."""
    model, weights = _expected(model, BEVFusion), _renamed(weights, [_BACKBONE, _NECK, *_TRANSFUSION])
    stored = [weights.pop(f"pts_middle_encoder.{name}", torch.empty(0)).tolist() for name in _AWML_ENCODING]
    trained_arguments.require(
        trained_arguments.bevfusion_lines(weights, model) + trained_arguments.encoding_lines(weights, model, *stored)
    )
    if model.pts_middle_encoder.encodes and not all(stored) and "pts_middle_encoder.conv_input.0.weight" in weights:
        raise CheckpointError(
            f"AWML stores its encoding in {', '.join(_AWML_ENCODING)}, and the checkpoint lacks some, so the model's "
            "bounds cannot be checked. Remove the rule of checkpoint.rename that drops them."
        )
    weights = from_either_spconv(weights, model)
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


def autoware_ml_ptv3(weights: Weights, model: nn.Module) -> Weights:
    weights = _renamed(weights, _PTV3)
    for pattern, feature in _NOT_IN_PTV3.items():
        if found := [key for key in weights if re.search(pattern, key)]:
            raise CheckpointError(f"the checkpoint has {feature}, as in {found[0]}. PTv3 here has no such layers.")
    trained_arguments.require(trained_arguments.ptv3_lines(weights, _expected(model, PTv3)))
    return weights


def pointcept_ptv3(weights: Weights, model: nn.Module) -> Weights:
    """Also AWML's."""
    return autoware_ml_ptv3(_renamed(weights, _POINTCEPT), model)


def _expected(model: nn.Module, kind: type[Model]) -> Model:
    if not isinstance(model, kind):
        raise CheckpointError(
            f"checkpoint.convert is for {kind.__name__}, and model.target gave a {type(model).__name__}."
        )
    return model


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
