"""mmdetection3d's form of the head: the classes fall into tasks, each with branches and suppression of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from stagecast.errors import ConfigError
from stagecast.lidar.boxes import circle_nms, rotated_nms
from stagecast.models.centerpoint.coder import BoxCoder, Boxes
from stagecast.models.centerpoint.head import HeadMaps, branches
from stagecast.models.layers import conv3x3

NORM_EPSILON = 1e-5
OVERLAP_DISTANCE = 3.0  # metres; two cars that are further apart have an IoU below the usual 0.2


def check_task_arguments(
    tasks: Sequence[int] | None, radii: Sequence[float] | None, iou: float | None, kernel: int, nms_per_class: bool
) -> None:
    if not tasks:
        if radii or iou is not None or kernel != 3:
            raise ConfigError("task_nms_radii, task_nms_iou and task_kernel are for a head with tasks. Give tasks too.")
        return
    if nms_per_class:
        raise ConfigError("a head with tasks suppresses within each task. Remove nms_per_class.")
    if radii and iou is not None:
        raise ConfigError("task_nms_radii asks for circle NMS, and task_nms_iou for rotated NMS. Remove one.")
    if radii and len(radii) != len(tasks):
        raise ConfigError(f"task_nms_radii has {len(radii)} radii for {len(tasks)} tasks.")
    if iou is not None and not 0 < iou < 1:
        raise ConfigError(f"task_nms_iou is {iou}; an IoU lies between 0 and 1.")
    if kernel not in (1, 3):
        raise ConfigError(f"task_kernel is {kernel}; it must be 1 or 3.")


class TaskHeads(nn.Module):
    """Each map holds the tasks' channels one after another."""

    def __init__(self, in_channels: int, channels: int, tasks: Sequence[int], kernel: int) -> None:
        super().__init__()
        self.shared_conv = conv3x3(in_channels, channels, epsilon=NORM_EPSILON)
        self.task_heads = nn.ModuleList(
            nn.ModuleDict(branches(channels, count, (kernel, kernel), NORM_EPSILON)) for count in tasks
        )

    def branches_of(self, name: str) -> list[nn.Module]:
        return [task.get_submodule(name) for task in self.task_heads]

    def forward(self, x: torch.Tensor) -> HeadMaps:
        shared = self.shared_conv(x)
        maps = [torch.cat([branch(shared) for branch in self.branches_of(name)], 1) for name in HeadMaps._fields]
        return HeadMaps(*maps)


@dataclass(frozen=True)
class TaskCoder(BoxCoder):
    """There is no peak filter, and `proposals_per_class` and `max_boxes` count for each task."""

    tasks: tuple[int, ...] = ()
    radii: tuple[float, ...] = ()
    nms_iou: float | None = None  # rotated NMS, in place of the radii

    def decode(self, maps: HeadMaps) -> Boxes:
        found = []
        first_class = 0
        cell_count = maps.heatmap.shape[2] * maps.heatmap.shape[3]
        for task, (classes, radius) in enumerate(zip(self.tasks, self.radii, strict=True)):
            logits = maps.heatmap[0, first_class : first_class + classes].flatten().float()
            ranked, places = logits.topk(min(self.proposals_per_class, len(logits)))
            regressions = [each.chunk(len(self.tasks), dim=1)[task] for each in maps[1:]]
            labels = places // cell_count + first_class
            boxes = self.boxes_at(HeadMaps(maps.heatmap, *regressions), ranked, labels, places % cell_count)
            keep = boxes["scores"] > self.score_threshold
            if self.nms_iou is not None:
                keep &= rotated_nms(boxes["boxes"], self.nms_iou)
            elif radius:
                keep &= circle_nms(boxes["boxes"][:, :2], radius)
            rows = keep.nonzero()[: self.max_boxes, 0]
            found.append({name: values[rows] for name, values in boxes.items()})
            first_class += classes
        joined = {name: torch.cat([each[name] for each in found]) for name in found[0]}
        order = joined["scores"].argsort(descending=True, stable=True)
        return {name: values[order] for name, values in joined.items()}
