"""Other frameworks' state dicts in our names and layouts. Each public function is a `checkpoint.convert`.

Each takes the checkpoint's `weights` and the `model` that config built, and returns the weights to load. It raises
`CheckpointError` if the model is of another class, or if the weights show other arguments than the model has. The
message then has the lines to write under `model.args`.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from stagecast.errors import CheckpointError
from stagecast.lidar.sparse.weights import Weights, from_either_spconv
from stagecast.models import trained_arguments, training_config
from stagecast.models.bevfusion import BEVFusion
from stagecast.models.centerpoint import CenterPoint
from stagecast.models.ptv3 import PTv3

Model = TypeVar("Model", bound=nn.Module)
# A regular expression for a key of theirs, and its replacement. Each list of rules is applied in order.
Rule = tuple[str, str | Callable[[re.Match[str]], str]]
_PARTS = ("conv", "norm")  # our names for the layers that they number
_BRANCH_LAYERS = {"0.conv": 0, "0.bn": 1, "1": 3}  # the places of a branch's layers in our flat list
_NECK: Rule = (r"^pts_neck\.(?:de)?blocks\.(\d+)\.([01])\.", lambda m: f"pts_neck.blocks.{m[1]}.{_PARTS[int(m[2])]}.")
_BACKBONE: Rule = (
    r"^pts_backbone\.blocks\.(\d+)\.(\d+)\.(?=\w+$)",  # a flat list of convolution, norm, ReLU
    lambda m: f"pts_backbone.blocks.{m[1]}.{int(m[2]) // 3}.{_PARTS[int(m[2]) % 3]}.",
)
_CENTER_HEAD: list[Rule] = [(r"^pts_bbox_head\.", "bbox_head."), (r"^(bbox_head\..*)\.bn\.", r"\1.norm.")]
_TRANSFUSION: list[Rule] = [
    # They nest a strided convolution and its norm in a Sequential. We list the two after the level's blocks.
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
_POSITION_ENCODING = ("conv", "conv_projection", "conv_norm")
_PTV3: list[Rule] = [
    (r"\.embedding\.stem\.", ".stem."),
    (r"\.enc\.enc(\d+)\.down\.proj\.", lambda m: f".down.{int(m[1]) - 1}.projection."),
    (r"\.enc\.enc(\d+)\.down\.norm\.0\.", lambda m: f".down.{int(m[1]) - 1}.norm."),
    (r"\.dec\.dec(\d+)\.up\.proj\.", r".up.\1."),
    (r"\.dec\.dec(\d+)\.up\.proj_skip\.", r".skip.\1."),
    (r"\.(?:enc\.enc|dec\.dec)(\d+)\.block(\d+)\.", r".blocks.\1.\2."),
    (r"\.cpe\.([012])\.", lambda m: f".{_POSITION_ENCODING[int(m[1])]}."),
    (r"\.(norm[12])\.0\.", r".\1."),
    (r"\.attn\.proj\.", ".projection."),
    (r"\.(?:attn|mlp\.0)\.(qkv|fc[12])\.", r".\1."),
]
_NOT_IN_PTV3 = {
    r"\.rpe\.": "tables of relative positions (enable_rpe)",
    r"\.norm\.\d+\.\w+$": "a norm for each dataset (PDNorm)",
}


def autoware_ml_centerpoint(weights: Weights, model: nn.Module) -> Weights:
    """Convert autoware-ml's CenterPoint. Raises `CheckpointError` unless `model` is a `CenterPoint` that fits."""
    model = _expected(model, CenterPoint)
    weights = _renamed(weights, [_NECK])
    trained_arguments.check_centerpoint(weights, model)
    return weights


def mmdet3d_centerpoint(weights: Weights, model: nn.Module, meta: Mapping[str, Any] | None = None) -> Weights:
    """Convert the pillar CenterPoint of mmdetection3d or of AWML.

    `meta` is the checkpoint's entry of that name, in which MMEngine stores the training config.

    Raises:
        CheckpointError: If `model` is no `CenterPoint` that fits, or if the training config has a setting that is
            not supported, such as `legacy`.
    """
    model = _expected(model, CenterPoint)
    training_config.check_centerpoint(meta or {})
    weights = _renamed(weights, [_BACKBONE, _NECK, *_CENTER_HEAD])
    trained_arguments.check_centerpoint(weights, model)
    return _with_transposed_neck(weights, model)


def autoware_ml_bevfusion(weights: Weights, model: nn.Module) -> Weights:
    """Convert autoware-ml's BEVFusion. Raises `CheckpointError` unless `model` is a `BEVFusion` that fits."""
    model = _expected(model, BEVFusion)
    weights = _renamed(weights, _AUTOWARE_ML_TRANSFUSION)
    trained_arguments.check_bevfusion(weights, model)
    # Their position encodings are Linear layers, and ours convolve with a kernel of 1.
    linear = {key: value for key, value in weights.items() if "_pos_encoding." in key and value.ndim == 2}
    return weights | {key: value[:, :, None] for key, value in linear.items()}


def mmdet3d_bevfusion(weights: Weights, model: nn.Module) -> Weights:
    """Convert the LiDAR-only BEVFusion of mmdetection3d or of AWML.

    Raises:
        CheckpointError: If `model` is no `BEVFusion` that fits, if the bounds of AWML's encoding were dropped, or if
            the sparse weights' shapes fit both spconv 1 and spconv 2.
    """
    model = _expected(model, BEVFusion)
    weights = _renamed(weights, [_BACKBONE, _NECK, *_TRANSFUSION])
    encoding = [weights.pop(f"pts_middle_encoder.{name}", torch.empty(0)).tolist() for name in _AWML_ENCODING]
    trained_arguments.check_bevfusion(weights, model, *encoding)
    has_encoder = "pts_middle_encoder.conv_input.0.weight" in weights
    if has_encoder and model.pts_middle_encoder.encodes and not all(encoding):
        raise CheckpointError(
            f"AWML stores its encoding in {', '.join(_AWML_ENCODING)}, and the checkpoint lacks some, so the model's "
            "bounds cannot be checked. Remove the rule of checkpoint.rename that drops them."
        )
    weights = from_either_spconv(weights, model)
    weights = _with_transposed_neck(weights, model)
    # Their grid is (x, y, z) and ours (y, x, z), so every kernel is transposed.
    for key, weight in weights.items():
        if weight.ndim == 4:  # [out, in, x, y]
            weights[key] = weight.transpose(2, 3)
        elif weight.ndim == 5:  # [out, x, y, z, in]
            weights[key] = weight.transpose(1, 2)
    for name in ("query", "key"):
        # Their first layer has a bias, which the BatchNorm after it can take as part of its mean.
        bias = f"bbox_head.decoder.0.{name}_pos_encoding.0.bias"
        mean = f"bbox_head.decoder.0.{name}_pos_encoding.1.running_mean"
        if mean in weights and bias in weights:
            weights[mean] = weights[mean] - weights.pop(bias)
    return weights


def autoware_ml_ptv3(weights: Weights, model: nn.Module) -> Weights:
    """Convert autoware-ml's PTv3 for segmentation.

    Raises:
        CheckpointError: If `model` is no `PTv3` that fits, or if the checkpoint has relative positions or PDNorm.
    """
    weights = _renamed(weights, _PTV3)
    for pattern, feature in _NOT_IN_PTV3.items():
        if found := [key for key in weights if re.search(pattern, key)]:
            raise CheckpointError(f"the checkpoint has {feature}, as in {found[0]}. PTv3 here has no such layers.")
    trained_arguments.check_ptv3(weights, _expected(model, PTv3))
    return weights


def pointcept_ptv3(weights: Weights, model: nn.Module) -> Weights:
    """Convert the PT-v3m1 of Pointcept or of AWML. It raises what `autoware_ml_ptv3` does."""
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
