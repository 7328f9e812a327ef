"""mmdetection3d's form of the head: the classes fall into tasks, each with branches and suppression of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from stagecast.lidar.boxes import circle_nms
from stagecast.models.centerpoint.coder import BoxCoder, Boxes
from stagecast.models.centerpoint.head import HeadMaps, branches
from stagecast.models.layers import conv3x3

NORM_EPSILON = 1e-5


class TaskHeads(nn.Module):
    """Each map holds the tasks' channels one after another."""

    def __init__(self, in_channels: int, channels: int, tasks: Sequence[int]) -> None:
        super().__init__()
        self.shared_conv = conv3x3(in_channels, channels, epsilon=NORM_EPSILON)
        self.task_heads = nn.ModuleList(nn.ModuleDict(branches(channels, count, 3, NORM_EPSILON)) for count in tasks)

    def forward(self, x: torch.Tensor) -> HeadMaps:
        shared = self.shared_conv(x)
        return HeadMaps(
            *(torch.cat([task.get_submodule(name)(shared) for task in self.task_heads], 1) for name in HeadMaps._fields)
        )


@dataclass(frozen=True)
class TaskCoder(BoxCoder):
    """There is no peak filter, and `proposals_per_class` and `max_boxes` count for each task."""

    tasks: tuple[int, ...] = ()
    radii: tuple[float, ...] = ()

    def decode(self, maps: HeadMaps) -> Boxes:
        found, first_class = [], 0
        cell_count = maps.heatmap.shape[2] * maps.heatmap.shape[3]
        for task, (classes, radius) in enumerate(zip(self.tasks, self.radii, strict=True)):
            logits = maps.heatmap[0, first_class : first_class + classes].flatten().float()
            ranked, places = logits.topk(min(self.proposals_per_class, len(logits)))
            own = HeadMaps(maps.heatmap, *(each.chunk(len(self.tasks), dim=1)[task] for each in maps[1:]))
            boxes = self.boxes_at(own, ranked, places // cell_count + first_class, places % cell_count)
            keep = (boxes["scores"] > self.score_threshold) & circle_nms(boxes["boxes"][:, :2], radius)
            rows = keep.nonzero()[: self.max_boxes, 0]
            found.append({name: values[rows] for name, values in boxes.items()})
            first_class += classes
        joined = {name: torch.cat([each[name] for each in found]) for name in found[0]}
        order = joined["scores"].argsort(descending=True, stable=True)
        return {name: values[order] for name, values in joined.items()}
