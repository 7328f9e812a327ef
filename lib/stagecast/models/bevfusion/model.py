"""The BEVFusion network, its plain forward pass, its loss and its stages."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from stagecast import BoxSelection, GraphStage, Padded, StageContext, TorchStage
from stagecast.errors import ConfigError, choices
from stagecast.lidar.grid import NAN_PADDING, POINT_FEATURES, VoxelGrid, checked_points, unless_empty
from stagecast.lidar.sparse import sparse_stages
from stagecast.lidar.voxels import bounded_voxels, voxelize
from stagecast.model.config import Factory
from stagecast.model.stages import Stage, graph_stages
from stagecast.models.bevfusion.autoware import node_parameters, node_stages, node_tasks
from stagecast.models.bevfusion.coder import Proposals, QueryCoder
from stagecast.models.bevfusion.encoder import SparseEncoder
from stagecast.models.bevfusion.head import DECODERS, Queries, TransFusionHead
from stagecast.models.layers import CLASSES, NORM_EPSILON, SecondBackbone, SecondNeck

LAYOUTS = ("stages", "autoware")
PREDICTIONS = ("boxes", "scores", "labels", "proposals", "margins")


class DenseNetwork(nn.Module):
    def __init__(self, model: "BEVFusion") -> None:
        super().__init__()
        self.pts_backbone = model.pts_backbone
        self.pts_neck = model.pts_neck
        self.bbox_head = model.bbox_head

    def forward(self, lidar_bev: torch.Tensor) -> Proposals:
        return Proposals.of(self.bbox_head(self.pts_neck(self.pts_backbone(lidar_bev))))


class BEVFusion(nn.Module):
    """BEVFusion's LiDAR branch with the TransFusion head. The defaults are the nuScenes model.

    docs/bevfusion.md lists the arguments that other frameworks' weights need.

    Args:
        classes: Their names, in the order of the labels.
        point_range: The minima of x, y and z in metres, then the maxima.
        voxel_size: Along x, y and z, in metres.
        max_time_lag, max_intensity: The upper bounds of those two features, which scale their encoding.
        use_intensity: Whether intensity is a feature.
        points_per_voxel: A voxel is the mean of its first points, up to so many.
        encode_means, octaves: Whether the means are encoded as sines and cosines, and at how many frequencies.
        max_voxels: The capacities at the input and after each strided convolution.
        sparse_channels, sparse_blocks: The width of each sparse level, and the residual blocks in each.
        sparse_form, do_sort, fuse_bias: The `form`, `do_sort` and `fuse_bias` of `sparse_stages`.
        backbone_channels, backbone_depths, neck_channels: The sizes of the dense network's two levels.
        head_channels, attention_heads, feedforward_channels, branch_channels: The sizes of the head.
        shared_conv_norm_act: Whether BatchNorm and ReLU follow the head's first convolution, in place of a bias.
        head_norm_epsilon: Of the head's BatchNorm layers.
        decoder: `mmdet3d` adds positions at each attention, and `autoware_ml` once, before the layer.
        predicts_top: Whether the head has learned the z of a box's top. The boxes still have the centre's.
        proposals: How many of the heatmap's best cells become queries.
        peak_classes: The classes whose proposals must be 3 x 3 maxima. By default, all.
        border_peaks: Whether a cell on the map's border may be a proposal for `peak_classes`: always (True), never
            (False), or if it is a maximum (`filtered`).
        score_threshold: A box's score must be above it.
        nms_radius, nms_classes: In each of the first `nms_classes` classes, a box within so many metres of a better
            one is dropped. A radius of 0 turns that off.
        layout: `stages` gives two graphs. `autoware` gives the one graph of Autoware's node, in the plugin form.

    Raises:
        ConfigError: `layout`, `decoder` or `border_peaks` has none of these values, `octaves` is below 1, or the range
            and the voxel size do not make a grid.
    """

    input_padding = NAN_PADDING

    def __init__(
        self,
        classes: Sequence[str] = CLASSES,
        point_range: Sequence[float] = (-54.0, -54.0, -5.0, 54.0, 54.0, 3.0),
        voxel_size: Sequence[float] = (0.075, 0.075, 0.2),
        max_time_lag: float = 0.5,
        points_per_voxel: int = 32,
        max_voxels: Sequence[int] = (160_000, 256_000, 160_000, 80_000),
        sparse_channels: Sequence[int] = (16, 32, 64, 128),
        sparse_blocks: int = 2,
        sparse_form: str = "standard",
        do_sort: bool = True,
        backbone_channels: Sequence[int] = (128, 256),
        backbone_depths: Sequence[int] = (5, 5),
        neck_channels: int = 256,
        head_channels: int = 128,
        attention_heads: int = 8,
        feedforward_channels: int = 256,
        branch_channels: int = 128,
        shared_conv_norm_act: bool = True,
        proposals: int = 200,
        peak_classes: Sequence[str] | None = None,
        score_threshold: float = 0.01,
        nms_radius: float = 0.5,
        nms_classes: int = 3,
        encode_means: bool = True,
        border_peaks: bool | Literal["filtered"] = True,
        head_norm_epsilon: float = NORM_EPSILON,
        layout: str = "stages",
        use_intensity: bool = True,
        max_intensity: float = 255.0,
        octaves: int = 5,
        decoder: str = "mmdet3d",
        predicts_top: bool = False,
        fuse_bias: bool = True,
    ) -> None:
        super().__init__()
        self.grid = VoxelGrid(tuple(point_range), tuple(voxel_size))
        self.classes = tuple(classes)
        self.points_per_voxel = points_per_voxel
        self.max_voxels = tuple(max_voxels)
        if layout not in LAYOUTS:
            raise ConfigError(f"BEVFusion has no layout '{layout}'. {choices(layout, LAYOUTS)}")
        if decoder not in DECODERS:
            raise ConfigError(f"BEVFusion has no decoder '{decoder}'. {choices(decoder, DECODERS)}")
        if border_peaks not in (True, False, "filtered"):
            raise ConfigError(f"border_peaks is '{border_peaks}'; it must be true, false or filtered.")
        for name in peak_classes or ():
            if name not in classes:
                raise ConfigError(
                    f"peak_classes has '{name}', which is not among the classes. {choices(name, classes)}"
                )
        if octaves < 1:
            raise ConfigError(f"octaves is {octaves}. For no sines and cosines, write encode_means: false.")
        self.layout = layout
        self.sparse_form = "plugin" if layout == "autoware" else sparse_form
        self.do_sort = do_sort
        self.fuse_bias = fuse_bias
        width, height, depth = self.grid.shape
        highest = [*point_range[3:], max_intensity, max_time_lag] if use_intensity else [*point_range[3:], max_time_lag]
        self.use_intensity = use_intensity
        self.point_features = len(highest)
        lowest = [*point_range[:3], *[0.0] * (len(highest) - 3)]
        # One more cell in z, so that 40 cells come down to 2.
        self.pts_middle_encoder = encoder = SparseEncoder(
            (height, width, depth + 1), lowest, highest, sparse_channels, sparse_blocks, octaves if encode_means else 0
        )
        self.pts_backbone = SecondBackbone(encoder.out_channels, backbone_channels, backbone_depths, (1, 2))
        self.pts_neck = SecondNeck(backbone_channels, neck_channels, (1, 2))
        filtered = [peak_classes is None or name in peak_classes for name in classes]
        self.bbox_head = TransFusionHead(
            in_channels=self.pts_neck.out_channels,
            map_shape=encoder.map_shape,
            filtered=filtered,
            proposals=proposals,
            channels=head_channels,
            heads=attention_heads,
            feedforward=feedforward_channels,
            branch_channels=branch_channels,
            shared_conv_norm_act=shared_conv_norm_act,
            border_peaks=border_peaks,
            norm_epsilon=head_norm_epsilon,
            decoder=decoder,
            predicts_top=predicts_top,
        )

        stride = 2 ** (len(sparse_channels) - 1)
        cell_size = (voxel_size[0] * stride, voxel_size[1] * stride)
        self.coder = QueryCoder((point_range[0], point_range[1]), cell_size, score_threshold, nms_radius, nms_classes)
        # A rival is a neighbour in the 3x3 peak filter, or a box within the suppression radius.
        self.box_selection = BoxSelection(score_threshold, None, nms_radius + 2 * math.hypot(*cell_size))

    def features_of(self, points: torch.Tensor) -> torch.Tensor:
        return checked_points(points, POINT_FEATURES, self.use_intensity)

    def queries(self, clouds: Sequence[torch.Tensor]) -> Queries:
        frames = [voxelize(self.features_of(cloud), self.grid, self.points_per_voxel) for cloud in clouds]
        for number, (_, indices) in enumerate(frames):
            indices[:, 0] = number
        means, indices = (torch.cat(each) for each in zip(*frames, strict=True))
        lidar_bev = self.pts_middle_encoder(means, indices, len(clouds))
        return self.bbox_head(self.pts_neck(self.pts_backbone(lidar_bev)))

    def forward(self, points: torch.Tensor) -> dict[str, torch.Tensor]:
        boxes = self.coder.decode(Proposals.of(self.queries([points])))
        return unless_empty(boxes, self.features_of(points), self.grid)

    def loss(self, samples: Sequence[Mapping[str, Any]]) -> torch.Tensor:
        queries = self.queries([sample["points"] for sample in samples])
        return self.coder.loss(queries, [sample["labels"] for sample in samples])

    def build_stages(self) -> list[Stage]:
        sparse = sparse_stages(
            "sparse_encoder",
            self.pts_middle_encoder,
            channels=self.point_features,
            inputs=("voxel_means", "voxel_indices"),
            outputs=("lidar_bev",),
            capacities=self.max_voxels,
            count="voxel_count",
            form=self.sparse_form,
            do_sort=self.do_sort,
            fuse_bias=self.fuse_bias,
            half_borders=("lidar_bev",),
            channels_last=("lidar_bev",),
        )
        dense = GraphStage(
            "backbone_neck_head",
            DenseNetwork(self),
            inputs=("lidar_bev",),
            outputs=Proposals._fields,
            half_borders=("lidar_bev",),
            channels_last=("lidar_bev",),
            unordered_by="proposal",
        )
        if self.layout == "autoware":
            return [*node_stages(self, graph_stages(sparse)[0], dense), TorchStage("decode", self._decode_for_node)]
        return [TorchStage("voxelize", self._voxelize), *sparse, dense, TorchStage("decode", self._decode)]

    def objection_to(self, sample: Mapping[str, torch.Tensor]) -> str | None:
        return self.grid.objection_to(self.features_of(sample["points"]))

    def bundle_files(self) -> dict[str, str]:
        return node_parameters(self) if self.layout == "autoware" else {}

    def bundle_tasks(self) -> dict[str, Factory]:
        return node_tasks(self) if self.layout == "autoware" else {}

    def assemble_predictions(self, fields: Mapping[str, torch.Tensor]) -> Padded:
        return Padded({name: fields[name] for name in PREDICTIONS if name in fields}, fields["box_count"])

    def _voxelize(self, context: StageContext) -> dict[str, torch.Tensor]:
        points = self.features_of(context["points"])
        return bounded_voxels(points, self.grid, self.points_per_voxel, self.max_voxels[0])._asdict()

    def _decode_for_node(self, context: StageContext) -> dict[str, torch.Tensor]:
        """The node's graph does not say which proposals it chose, so the boxes cannot say so either."""
        decoded = self._decode(StageContext(context, peak_score=context["score"], proposal=context["label_pred"]))
        return {name: values for name, values in decoded.items() if name not in ("proposals", "margins")}

    def _decode(self, context: StageContext) -> dict[str, torch.Tensor]:
        proposals = Proposals(*(context[name] for name in Proposals._fields))
        if proposals.score.is_cuda:
            from stagecast.models.bevfusion.kernels import decode_boxes

            boxes, count = decode_boxes(self.coder, proposals, context["voxel_count"])
        else:
            boxes = self.coder.decode(proposals)
            count = len(boxes["scores"]) * (context["voxel_count"] > 0)  # a tensor, and 0 for an empty frame
        return {**boxes, "box_count": count}
