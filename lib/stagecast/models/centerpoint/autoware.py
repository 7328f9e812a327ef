"""Autoware's CenterPoint node: its parameters, and its box convention, which differs in sizes and yaw.

The node reads `dim` as width, length, height, and publishes the yaw -atan2(rot[0], rot[1]) - pi / 2.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import torch

from stagecast.models.centerpoint.head import HeadMaps
from stagecast.models.ros import parameter_file

if TYPE_CHECKING:
    from stagecast.models.centerpoint.model import CenterPoint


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
        for parameter in (each for name, each in head.named_parameters() if f".{branch}.1." in f".{name}"):
            parameter.copy_(convert(parameter, 0))
    return head


def maps_from_node(maps: HeadMaps) -> HeadMaps:
    """Each conversion is its own inverse."""
    return maps._replace(dim=_swap_sizes(maps.dim, 1), rot=_turn(maps.rot, 1))


def node_parameters(model: CenterPoint) -> dict[str, str]:
    parameters = {
        "class_names": [name.upper().replace("MOTORCYCLE", "MOTORBIKE") for name in model.classes],
        "point_feature_size": model.point_features,
        "max_voxel_size": model.max_pillars,
        "point_cloud_range": [float(value) for value in model.grid.point_range],
        "voxel_size": [float(value) for value in model.grid.voxel_size],
        "downsample_factor": round(model.coder.cell_size[0] / model.grid.voxel_size[0]),
        "encoder_in_feature_size": model.point_features + model.decorations,
        "has_variance": False,
        "has_twist": True,
    }
    return {"centerpoint_ml_package.param.yaml": parameter_file({"model_params": parameters})}
