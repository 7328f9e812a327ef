"""The box convention of Autoware's CenterPoint node, which differs from the model's in sizes and yaw.

The node reads `dim` as width, length, height, and publishes the yaw -atan2(rot[0], rot[1]) - pi / 2.
"""

import copy

import torch

from stagecast.models.centerpoint.head import CenterHead, HeadMaps


def _swap_sizes(dim: torch.Tensor, axis: int) -> torch.Tensor:
    length, width, height = dim.split(1, axis)
    return torch.cat([width, length, height], axis)


def _turn(rot: torch.Tensor, axis: int) -> torch.Tensor:
    return -rot.flip(axis)


@torch.no_grad()
def head_for_node(head: CenterHead) -> CenterHead:
    """A copy with its last layers' filters reordered, so that the conversion costs the engine nothing."""
    head = copy.deepcopy(head)
    for branch, convert in (("dim", _swap_sizes), ("rot", _turn)):
        for parameter in head.get_submodule(f"{branch}.1").parameters():
            parameter.copy_(convert(parameter, 0))
    return head


def maps_from_node(maps: HeadMaps) -> HeadMaps:
    """Each conversion is its own inverse."""
    return maps._replace(dim=_swap_sizes(maps.dim, 1), rot=_turn(maps.rot, 1))
