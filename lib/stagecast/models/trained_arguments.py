"""The arguments that a checkpoint's weights show, compared with the model's.

Each `check_*` function takes weights in our names, and raises `CheckpointError` with the lines that config lacks. The
model's own arguments are read from its state dict in the same way. Whatever a checkpoint does not show is passed over
here; strict loading then names the keys.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import yaml

from stagecast.errors import CheckpointError
from stagecast.lidar.pillars import DECORATIONS
from stagecast.lidar.sparse.weights import Weights
from stagecast.models.bevfusion import BEVFusion
from stagecast.models.centerpoint import CenterPoint
from stagecast.models.centerpoint.tasks import TaskHeads
from stagecast.models.ptv3 import PTv3

Arguments = dict[str, Any]
CLASS_COUNT = "classes"


def check_centerpoint(weights: Weights, model: CenterPoint) -> None:
    lines = _pillar_lines(weights, model) + _differing(_centerpoint, weights, model)
    if "bbox_head.heatmap.1.bias" in weights and isinstance(model.bbox_head, TaskHeads):
        lines.append("tasks: null  # the checkpoint's head has none")
    _refuse_if_any(lines)


def check_bevfusion(
    weights: Weights,
    model: BEVFusion,
    lowest: Sequence[float] = (),
    highest: Sequence[float] = (),
    exponents: Sequence[float] = (),
) -> None:
    """The last three describe the voxels' encoding. Only AWML stores them."""
    lines = _differing(_bevfusion, weights, model) + _encoding_lines(weights, model, lowest, highest, exponents)
    _refuse_if_any(lines)


def check_ptv3(weights: Weights, model: PTv3) -> None:
    lines = _differing(_ptv3, weights, model)
    features = _size(weights, r"encoder\.stem\.0\.weight", -1)
    if features is not None and features != len(model.feature_scales):
        lines.append(f"feature_scales: [...]  # {features} factors; the model has {len(model.feature_scales)}")
    # Every source's decoder convolves the skip, though no weight shows it.
    lines += _lines({"convolve_skip": True}, {"convolve_skip": model.seg3d_head.convolve_skip})
    _refuse_if_any(lines)


def _refuse_if_any(lines: list[str]) -> None:
    if lines:
        start = "the checkpoint was trained with other arguments than the model has. Write under model.args:"
        raise CheckpointError("\n  ".join([start, *lines]))


def _encoding_lines(
    weights: Weights, model: BEVFusion, lowest: Sequence[float], highest: Sequence[float], exponents: Sequence[float]
) -> list[str]:
    encoder = model.pts_middle_encoder
    own = {
        "use_intensity": model.use_intensity,
        "encode_means": encoder.encodes,
        "octaves": encoder.frequencies.shape[1] or None,
        **_bounds(*encoder.bounds),
    }
    trained = {}
    first = weights.get("pts_middle_encoder.conv_input.0.weight")
    if first is not None and first.ndim == 5:
        is_spconv2 = first.shape[1:4] == (3, 3, 3)
        in_channels = first.shape[4] if is_spconv2 else first.shape[3]
        trained = _encoding(in_channels, len(exponents))
    if lowest and highest and exponents:
        if any(lowest[3:]):
            raise CheckpointError(f"the checkpoint's lower bounds are {lowest}; beyond x, y and z they must be 0.")
        trained |= _bounds(lowest, highest)
    return _lines(trained, own)


def _encoding(width: int, octaves: int) -> Arguments:
    """What the first convolution's input width shows. Unless `octaves` is known, there is one for each feature."""
    for features in (4, 5):
        if width == features:
            return {"use_intensity": features == 5, "encode_means": False}
        if width == 2 * features * (octaves or features):
            return {"use_intensity": features == 5, "encode_means": True, "octaves": octaves or features}
    return {}


def _bounds(lowest: Sequence[float], highest: Sequence[float]) -> Arguments:
    # A checkpoint holds float32, in which 0.2 reads 0.20000000298.
    low = [float(f"{value:.6g}") for value in lowest]
    high = [float(f"{value:.6g}") for value in highest]
    intensity = {"max_intensity": high[3]} if len(high) == 5 else {}
    return {"point_range": [*low[:3], *high[:3]], **intensity, "max_time_lag": high[-1]}


def _pillar_lines(weights: Weights, model: CenterPoint) -> list[str]:
    own = model.point_features + model.decorations
    width = _size(weights, r"pts_voxel_encoder\.pfn_layers\.0\.linear\.weight", -1)
    if width is None or width == own:
        return []
    lines = [f"# a pillar has {width} features, and the model's has {own}"]
    lacking = model.input_columns + DECORATIONS - width
    if lacking == -1:
        lines.append("# if it was trained with_distance, that is the extra one, and it cannot be imported. Otherwise:")
    if lacking not in (0, 1, 2):
        return [*lines, f"point_features: {model.input_columns + width - own}"]
    # With one feature less, the shape does not show whether that is intensity or the offset in z.
    doubt = "  # or, if the points had intensity, the other way round" if lacking == 1 else ""
    return [*lines, f"use_intensity: {_text(lacking == 0)}", f"pillar_center_z: {_text(lacking < 2)}{doubt}"]


def _centerpoint(weights: Weights) -> Arguments:
    widths = _sizes(weights, r"pts_voxel_encoder\.pfn_layers\.(\d+)\.norm\.weight")
    kernels = _sizes(weights, r"pts_neck\.blocks\.(\d+)\.conv\.weight", -1)
    tasks = _sizes(weights, r"bbox_head\.task_heads\.(\d+)\.heatmap\.1\.bias")
    return {
        "encoder_channels": [2 * width for width in widths[:-1]] + widths[-1:],
        **_backbone(weights),
        # Scales ascend, so a kernel shrinks its level if a later one is smaller.
        "neck_scales": [size if size == min(kernels[level:]) else 1 / size for level, size in enumerate(kernels)],
        "head_channels": _size(weights, r"bbox_head\.shared_conv\.norm\.weight"),
        "tasks": tasks,
        "task_kernel": _size(weights, r"bbox_head\.task_heads\.0\.heatmap\.1\.weight", -1),
        CLASS_COUNT: sum(tasks) or _size(weights, r"bbox_head\.heatmap\.1\.bias"),
    }


def _backbone(weights: Weights) -> Arguments:
    channels = _sizes(weights, r"pts_backbone\.blocks\.(\d+)\.0\.norm\.weight")
    layers = _counts(weights, r"pts_backbone\.blocks\.{}\.\d+\.norm\.weight", len(channels))
    return {
        "backbone_channels": channels,
        "backbone_depths": [count - 1 for count in layers],
        "neck_channels": _size(weights, r"pts_neck\.blocks\.0\.norm\.weight"),
    }


def _bevfusion(weights: Weights) -> Arguments:
    level = r"pts_middle_encoder\.encoder_layers\.encoder_layer"
    decoder = "bbox_head.decoder.0"
    trained = {
        "sparse_channels": _sizes(weights, level + r"(\d+)\.0\.bn1\.weight"),
        "sparse_blocks": len(_sizes(weights, level + r"1\.(\d+)\.bn1\.weight")) or None,
        **_backbone(weights),
        "head_channels": _size(weights, r"bbox_head\.shared_conv\.weight"),
        "feedforward_channels": _size(weights, rf"{decoder}\.ffn\.0\.bias"),
        "branch_channels": _size(weights, r"bbox_head\.prediction_heads\.0\.heads\.heatmap\.0\.weight"),
        CLASS_COUNT: _size(weights, r"bbox_head\.heatmap_head\.1\.bias"),
    }
    if trained["head_channels"]:
        trained["shared_conv_norm_act"] = "bbox_head.shared_norm.weight" in weights
    if f"{decoder}.key_pos_encoding.0.weight" in weights:
        trained["decoder"] = "mmdet3d" if f"{decoder}.key_pos_encoding.1.weight" in weights else "autoware_ml"
    return trained


def _ptv3(weights: Weights) -> Arguments:
    encoder = _sizes(weights, r"encoder\.stem\.1\.weight") + _sizes(weights, r"encoder\.down\.(\d+)\.norm\.weight")
    decoder = _sizes(weights, r"seg3d_head\.up\.(\d+)\.1\.weight")
    trained = {
        "encoder_channels": encoder,
        "encoder_depths": _counts(weights, r"encoder\.blocks\.{}\.\d+\.qkv\.weight", len(encoder)),
        "decoder_channels": decoder,
        "decoder_depths": _counts(weights, r"seg3d_head\.blocks\.{}\.\d+\.qkv\.weight", len(decoder)),
        CLASS_COUNT: _size(weights, r"seg3d_head\.classifier\.bias"),
    }
    if (stem := weights.get("encoder.stem.0.weight")) is not None:
        trained["stem_kernel"] = stem.shape[1] if stem.ndim == 5 else 1
    return trained


def _differing(read: Callable[[Weights], Arguments], weights: Weights, model: torch.nn.Module) -> list[str]:
    return _lines(read(weights), read(model.state_dict()))


def _lines(trained: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """A line of config for each argument that the checkpoint shows, and that differs from the model's own."""
    lines = []
    for name, value in trained.items():
        if value in (None, [], own.get(name)):
            continue
        present = "none" if own.get(name) in (None, []) else _text(own[name])
        if name == CLASS_COUNT:
            lines.append(f"{name}: [...]  # {value} names; the model has {present}")
        else:
            lines.append(f"{name}: {_text(value)}  # the model has {present}")
    return lines


def _text(value: object) -> str:
    """As YAML on one line. It is dumped inside a list, since PyYAML ends a bare value with a line of dots."""
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf).strip()[1:-1]


def _sizes(weights: Weights, pattern: str, axis: int = 0) -> list[int]:
    """The size along `axis` of each weight whose name matches, ordered by the number that the pattern captures."""
    matches = [match for key, value in weights.items() if (match := re.fullmatch(pattern, key)) and value.ndim]
    matches.sort(key=lambda match: [int(number) for number in match.groups()])
    return [weights[match[0]].shape[axis] for match in matches]


def _size(weights: Weights, pattern: str, axis: int = 0) -> int | None:
    return next(iter(_sizes(weights, pattern, axis)), None)


def _counts(weights: Weights, pattern: str, levels: int) -> list[int]:
    """How many weights match, with each level's number in the pattern."""
    return [len(_sizes(weights, pattern.format(level))) for level in range(levels)]
