"""Autoware's CenterPoint node: its parameters, and its box convention, which differs in sizes and yaw.

The node reads `dim` as width, length, height, and publishes the yaw -atan2(rot[0], rot[1]) - pi / 2.
"""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING

import torch

from stagecast.errors import ConfigError
from stagecast.models.centerpoint.head import HeadMaps
from stagecast.models.ros import grid_parameters, parameter_file

if TYPE_CHECKING:
    from stagecast.models.centerpoint.model import CenterPoint

NODE = "Autoware's CenterPoint node"
PILLAR_CHANNELS = 32
ENCODER_INPUTS = {4: (9, 10), 5: (11,)}  # by the number of point features


def _swap_sizes(dim: torch.Tensor, axis: int) -> torch.Tensor:
    length, width, height = dim.split(1, axis)
    return torch.cat([width, length, height], axis)


def _turn(rot: torch.Tensor, axis: int) -> torch.Tensor:
    return -rot.flip(axis)


@torch.no_grad()
def head_for_node(head: torch.nn.Module) -> torch.nn.Module:
    """A copy with its last layers' filters reordered, so that the conversion costs the engine nothing."""
    head = copy.deepcopy(head)
    for branch, convert in (("dim", _swap_sizes), ("rot", _turn)):
        for name, parameter in head.named_parameters():
            if f".{branch}.1." in f".{name}":  # the weight and the bias of the branch's last layer
                parameter.copy_(convert(parameter, 0))
    return head


def maps_from_node(maps: HeadMaps) -> HeadMaps:
    """Back to the model's convention. Each conversion is its own inverse."""
    return maps._replace(dim=_swap_sizes(maps.dim, 1), rot=_turn(maps.rot, 1))


def node_parameters(model: CenterPoint) -> dict[str, str]:
    """The parameter file's text, by its name. `plan` asks for it, so a model that the node cannot run fails early."""
    grid = model.grid
    layers = model.pts_voxel_encoder.pfn_layers
    first, last = layers[0].get_submodule("linear"), layers[-1].get_submodule("linear")
    stride = model.coder.cell_size[0] / grid.voxel_size[0]
    assert isinstance(first, torch.nn.Linear) and isinstance(last, torch.nn.Linear)
    if problem := _incompatibility(model.point_features, first.in_features, last.out_features, stride):
        raise ConfigError(f"layout: autoware: {NODE} {problem}. Change the model, or use layout: points.")
    names = [name.upper().replace("MOTORCYCLE", "MOTORBIKE") for name in model.classes]
    # The node starts only with a threshold for each class, and drops what lies beyond the last distance.
    farthest = float(math.ceil(math.sqrt(2) * max(map(abs, grid.point_range))))
    thresholds = {name: [float(model.coder.score_threshold)] for name in names}
    parameters = {
        "class_names": names,
        "point_feature_size": model.point_features,
        "max_voxel_size": model.max_pillars,
        **grid_parameters(grid),
        "downsample_factor": round(stride),
        "encoder_in_feature_size": first.in_features,
        "has_variance": False,
        "has_twist": True,
        "detection_score_thresholds": {"distance_bin_upper_limits": [farthest], "min_confidence_scores": thresholds},
    }
    return {"centerpoint_ml_package.param.yaml": parameter_file({"model_params": parameters})}


def _incompatibility(point_features: int, encoder_inputs: int, encoder_outputs: int, stride: float) -> str | None:
    if point_features not in ENCODER_INPUTS:
        return f"gives 4 or 5 features a point, but the model reads {point_features}"
    if encoder_inputs not in ENCODER_INPUTS[point_features]:
        counts = " or ".join(map(str, ENCODER_INPUTS[point_features]))
        return f"makes {counts} encoder inputs of {point_features} point features, but the model takes {encoder_inputs}"
    if encoder_outputs != PILLAR_CHANNELS:
        return f"takes {PILLAR_CHANNELS} features a pillar, but encoder_channels ends in {encoder_outputs}"
    if not math.isclose(stride, round(stride)):
        return f"needs a whole number of pillars to a cell of the head, but the strides give {stride:g}"
    return None
