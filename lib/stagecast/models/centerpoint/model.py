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
    """The defaults are the nuScenes model. docs/centerpoint.md explains the arguments."""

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
        self.input_columns, self.use_intensity = point_features, use_intensity
        self.point_features = point_features if use_intensity else point_features - 1  # those that the encoder reads
        self.decorations = pillars.DECORATIONS if pillar_center_z else pillars.DECORATIONS - 1
        self.points_per_pillar = points_per_pillar
        self.max_pillars = max_pillars
        self.max_points = max_points

        self.pts_voxel_encoder = PillarEncoder(self.point_features + self.decorations, encoder_channels)
        self.pts_backbone = SecondBackbone(encoder_channels[-1], backbone_channels, backbone_depths, backbone_strides)
        self.pts_neck = SecondNeck(backbone_channels, neck_channels, neck_scales)
        widths = (self.pts_neck.out_channels, head_channels)
        self.bbox_head = TaskHeads(*widths, tasks, task_kernel) if tasks else CenterHead(*widths, len(classes))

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
        return checked_points(points, self.input_columns, self.use_intensity)

    def head_maps(self, clouds: Sequence[torch.Tensor]) -> HeadMaps:
        grouped = [pillars.voxelize(self.features_of(cloud), self.grid, self.points_per_pillar) for cloud in clouds]
        decorated = [pillars.decorate(each, self.grid, self.decorations) for each in grouped]
        features = self.pts_voxel_encoder(torch.cat(decorated))
        per_cloud = features[:, 0].split([len(each.cells) for each in grouped])
        canvases = [pillars.scatter(rows, each.cells, self.grid) for rows, each in zip(per_cloud, grouped, strict=True)]
        return self.bbox_head(self.pts_neck(self.pts_backbone(torch.cat(canvases))))

    def forward(self, points: torch.Tensor) -> Boxes:
        return unless_empty(self.coder.decode(self.head_maps([points])), self.features_of(points), self.grid)

    def loss(self, samples: Sequence[Mapping[str, Any]]) -> torch.Tensor:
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
