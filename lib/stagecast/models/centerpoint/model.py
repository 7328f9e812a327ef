"""The CenterPoint network, its plain forward pass and its loss."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stagecast import BoxSelection, Padded
from stagecast.errors import ConfigError, choices
from stagecast.lidar import pillars
from stagecast.lidar.grid import NAN_PADDING, POINT_FEATURES, VoxelGrid, checked_points, unless_empty
from stagecast.model.stages import Stage
from stagecast.models.centerpoint.autoware import node_parameters
from stagecast.models.centerpoint.coder import BoxCoder, Boxes
from stagecast.models.centerpoint.encoder import PillarEncoder
from stagecast.models.centerpoint.head import CenterHead, HeadMaps
from stagecast.models.centerpoint.layouts import LAYOUTS
from stagecast.models.centerpoint.tasks import OVERLAP_DISTANCE, TaskCoder, TaskHeads, check_task_arguments
from stagecast.models.layers import CLASSES, SecondBackbone, SecondNeck


class CenterPoint(nn.Module):
    """CenterPoint on pillars: from `points` to `boxes`, `scores`, `labels` and `proposals`.

    The defaults are the nuScenes model. docs/centerpoint.md says what it computes.

    Args:
        classes: The names of the labels.
        point_range: The minima of x, y and z, then their maxima, in metres.
        voxel_size: A pillar's size in metres. In z it must span the range.
        point_features: The number of columns of `points`.
        points_per_pillar: A pillar keeps this many points, the first in input order.
        max_pillars, max_points: The most that a frame may have once the model is deployed.
        encoder_channels: The width of each layer of the pillar encoder.
        backbone_channels, backbone_depths, backbone_strides: For each level, its width, how many convolutions follow
            its first, and the stride of that first.
        neck_channels, neck_scales: The width that the neck gives every level, and by how much it enlarges each.
        head_channels: The width of the head's hidden layers.
        score_threshold: Boxes must score above it.
        proposals_per_class: How many of the best cells of each class, or of each task, go into suppression.
        nms_radius: A box is dropped within this many metres of a better one. 0 keeps all.
        max_boxes: The most boxes of a frame, or of each task.
        layout: `points`, or `autoware` for the two graphs that Autoware's node loads.
        tasks: For the head of mmdetection3d and AWML: how many classes each set of branches has.
        task_nms_radii: A radius for each task, in place of `nms_radius`.
        task_nms_iou: Rotated NMS at this IoU, in place of the radii.
        task_kernel: The size of both convolutions in a task's branch, 1 or 3.
        nms_per_class: Suppress only within a class. It is for a head without tasks.
        use_intensity: False drops a point's fourth column.
        pillar_center_z: False leaves z out of a point's offset to its pillar's centre.

    Raises:
        ConfigError: If the arguments contradict each other, or the grid does not fit the backbone's strides.
    """

    input_padding = NAN_PADDING

    def __init__(
        self,
        classes: Sequence[str] = CLASSES,
        point_range: Sequence[float] = (-51.2, -51.2, -5.0, 51.2, 51.2, 3.0),
        voxel_size: Sequence[float] = (0.2, 0.2, 8.0),
        point_features: int = POINT_FEATURES,
        points_per_pillar: int = 32,
        max_pillars: int = 96_000,
        max_points: int = 4_194_304,
        encoder_channels: Sequence[int] = (32, 32),
        backbone_channels: Sequence[int] = (64, 128, 256),
        backbone_depths: Sequence[int] = (3, 5, 5),
        backbone_strides: Sequence[int] = (2, 2, 2),
        neck_channels: int = 128,
        neck_scales: Sequence[float] = (0.5, 1, 2),
        head_channels: int = 64,
        score_threshold: float = 0.1,
        proposals_per_class: int = 100,
        nms_radius: float = 1.0,
        max_boxes: int = 100,
        layout: str = "points",
        tasks: Sequence[int] | None = None,
        task_nms_radii: Sequence[float] | None = None,
        task_nms_iou: float | None = None,
        task_kernel: int = 3,
        nms_per_class: bool = False,
        use_intensity: bool = True,
        pillar_center_z: bool = True,
    ) -> None:
        super().__init__()
        if layout not in LAYOUTS:
            raise ConfigError(f"CenterPoint has no layout '{layout}'. {choices(layout, LAYOUTS)}")
        if tasks and (sum(tasks) != len(classes) or (layout == "autoware" and len(tasks) > 1)):
            raise ConfigError("tasks must count every class once, and Autoware's node takes only one task.")
        if not use_intensity and point_features < 4:
            raise ConfigError(
                f"use_intensity: false drops a point's fourth column, but point_features is {point_features}."
            )
        check_task_arguments(tasks, task_nms_radii, task_nms_iou, task_kernel, nms_per_class)
        if layout == "autoware" and points_per_pillar != 32:
            raise ConfigError("Autoware's node gives each pillar 32 points, so points_per_pillar must be 32.")
        self.grid = VoxelGrid(tuple(point_range), tuple(voxel_size))
        width, height, depth = self.grid.shape
        total_stride = math.prod(backbone_strides)
        if depth != 1 or width % total_stride or height % total_stride:
            raise ConfigError(
                f"point_range and voxel_size give {width} x {height} x {depth} cells. Pillars need one cell "
                f"in z, and the backbone needs multiples of {total_stride} in x and y."
            )
        self.classes = tuple(classes)
        self.layout = layout
        self.input_columns = point_features
        self.use_intensity = use_intensity
        self.point_features = point_features if use_intensity else point_features - 1  # those that the encoder reads
        self.decorations = pillars.DECORATIONS if pillar_center_z else pillars.DECORATIONS - 1
        self.points_per_pillar = points_per_pillar
        self.max_pillars = max_pillars
        self.max_points = max_points

        self.pts_voxel_encoder = PillarEncoder(self.point_features + self.decorations, encoder_channels)
        self.pts_backbone = SecondBackbone(encoder_channels[-1], backbone_channels, backbone_depths, backbone_strides)
        self.pts_neck = SecondNeck(backbone_channels, neck_channels, neck_scales)
        self.bbox_head: TaskHeads | CenterHead
        if tasks:
            self.bbox_head = TaskHeads(self.pts_neck.out_channels, head_channels, tasks, task_kernel)
        else:
            self.bbox_head = CenterHead(self.pts_neck.out_channels, head_channels, len(classes))

        stride = backbone_strides[0] / neck_scales[0]
        cell_size = (voxel_size[0] * stride, voxel_size[1] * stride)
        origin = (point_range[0], point_range[1])
        self.coder = BoxCoder(
            origin, cell_size, score_threshold, proposals_per_class, nms_radius, max_boxes, nms_per_class
        )
        # A rival is a neighbour in the 3x3 peak filter, or a box within the suppression radius.
        self.box_selection = BoxSelection(score_threshold, max_boxes, nms_radius + math.hypot(*cell_size))
        if tasks:
            radii = tuple(task_nms_radii or [nms_radius] * len(tasks))
            self.coder = TaskCoder(**vars(self.coder), tasks=tuple(tasks), radii=radii, nms_iou=task_nms_iou)
            rival_distance = max(radii) if task_nms_iou is None else OVERLAP_DISTANCE
            self.box_selection = BoxSelection(score_threshold, None, rival_distance)

    def features_of(self, points: torch.Tensor) -> torch.Tensor:
        """The columns that the encoder reads, in float32. Raises `InputError` for points of another shape."""
        return checked_points(points, self.input_columns, self.use_intensity)

    def head_maps(self, clouds: Sequence[torch.Tensor]) -> HeadMaps:
        """The head's maps for a batch of point clouds."""
        grouped = [pillars.voxelize(self.features_of(cloud), self.grid, self.points_per_pillar) for cloud in clouds]
        decorated = [pillars.decorate(each, self.grid, self.decorations) for each in grouped]
        features = self.pts_voxel_encoder(torch.cat(decorated))
        per_cloud = features[:, 0].split([len(each.cells) for each in grouped])
        canvases = [pillars.scatter(rows, each.cells, self.grid) for rows, each in zip(per_cloud, grouped, strict=True)]
        return self.bbox_head(self.pts_neck(self.pts_backbone(torch.cat(canvases))))

    def forward(self, points: torch.Tensor) -> Boxes:
        """The boxes of one frame's points, [N, point_features]."""
        boxes = self.coder.decode(self.head_maps([points]))
        return unless_empty(boxes, self.features_of(points), self.grid)

    def loss(self, samples: Sequence[Mapping[str, Any]]) -> torch.Tensor:
        """Of samples with `points` and `labels`. Raises `ConfigError` for a head with tasks."""
        if isinstance(self.coder, TaskCoder):
            raise ConfigError("a head with tasks is for imported weights, and has no loss.")
        maps = self.head_maps([sample["points"] for sample in samples])
        return self.coder.loss(maps, [sample["labels"] for sample in samples])

    def objection_to(self, sample: Mapping[str, torch.Tensor]) -> str | None:
        return self.grid.objection_to(self.features_of(sample["points"]))

    def bundle_files(self) -> dict[str, str]:
        return node_parameters(self) if self.layout == "autoware" else {}

    def build_stages(self) -> list[Stage]:
        return LAYOUTS[self.layout](self)

    def assemble_predictions(self, fields: Mapping[str, torch.Tensor]) -> Padded:
        return Padded({name: fields[name] for name in ("boxes", "scores", "labels", "proposals")}, fields["box_count"])
