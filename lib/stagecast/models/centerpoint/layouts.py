"""The two ways to split CenterPoint into stages, over the same layers.

`points` is the fast one. `autoware` is the padded pair of graphs that Autoware's node loads.
"""

from __future__ import annotations

from collections import OrderedDict
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from stagecast import Capacity, GraphStage, StageContext, TorchStage
from stagecast.lidar.pillar_rows import pad_rows, paint_canvas, pillar_rows
from stagecast.model.stages import Stage
from stagecast.models.centerpoint.autoware import NODE, head_for_node, maps_from_node
from stagecast.models.centerpoint.encoder import PillarEncoder
from stagecast.models.centerpoint.head import HeadMaps
from stagecast.models.centerpoint.reached_network import ReachedNetwork
from stagecast.runtime.backends.pytorch import autocast_dtype

if TYPE_CHECKING:
    from stagecast.models.centerpoint.model import CenterPoint

ROWS = ("point_features", "pillar_starts", "pillar_sizes")


class RowEncoder(nn.Module):
    """The pillar encoder on rows of points."""

    def __init__(self, encoder: PillarEncoder, slots: int) -> None:
        super().__init__()
        self.pts_voxel_encoder = encoder
        self.slots = slots

    def forward(self, point_features: torch.Tensor, starts: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        return self.pts_voxel_encoder(pad_rows(point_features, starts, sizes, self.slots)).squeeze(1)


class TritonRowEncoder(RowEncoder):
    def forward(self, point_features: torch.Tensor, starts: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        from stagecast.models.centerpoint.encoder_kernel import encode_pillars

        dtype = autocast_dtype(point_features.device)
        return encode_pillars(self.pts_voxel_encoder, point_features, starts, sizes, self.slots, dtype)


def points_layout(model: CenterPoint) -> list[Stage]:
    encoder = model.pts_voxel_encoder
    slots = model.points_per_pillar
    parts: Any = model.pts_backbone, model.pts_neck, model.bbox_head
    reached = ReachedNetwork(*parts) if ReachedNetwork.suits(model.pts_neck) else None
    return [
        TorchStage("voxelize", partial(_voxelize, model)),
        GraphStage(
            "pillar_encoder",
            RowEncoder(encoder, slots),
            inputs=ROWS,
            outputs=("pillar_features",),
            onnx_dynamic_axes={
                "point_features": {0: "points"},
                "pillar_starts": {0: "pillars"},
                "pillar_sizes": {0: "pillars"},
                "pillar_features": {0: "pillars"},
            },
            capacities={
                "points": Capacity(model.max_points),
                "pillars": Capacity(model.max_pillars, "pillar_count"),
            },
            half_borders=("pillar_features",),
            accelerated=TritonRowEncoder(encoder, slots) if len(encoder.pfn_layers) <= 2 else None,
        ),
        *_from_pillar_features(model, "backbone_neck_head", fast_inputs=("spatial_features",), accelerated=reached),
    ]


def autoware_layout(model: CenterPoint) -> list[Stage]:
    def padded_pillars(context: StageContext) -> dict[str, torch.Tensor]:
        rows = _voxelize(model, context, fixed=True)
        features, starts, sizes = (rows.pop(name) for name in ROWS)
        return {**rows, "input_features": pad_rows(features, starts, sizes, model.points_per_pillar)}

    return [
        TorchStage("pillar_decorate", padded_pillars),
        GraphStage(
            "pts_voxel_encoder_centerpoint",
            model.pts_voxel_encoder,
            inputs=("input_features",),
            outputs=("pillar_features",),
            onnx_dynamic_axes={"input_features": {0: "pillars"}, "pillar_features": {0: "pillars"}},
            # The node discards an engine with any other profile.
            capacities={"pillars": Capacity(model.max_pillars, "pillar_count", model.max_pillars, model.max_pillars)},
            loaded_by=NODE,
        ),
        *_from_pillar_features(model, "pts_backbone_neck_head_centerpoint"),
    ]


LAYOUTS = {"points": points_layout, "autoware": autoware_layout}


def dense_network(model: CenterPoint) -> nn.Module:
    head = head_for_node(model.bbox_head) if model.layout == "autoware" else model.bbox_head
    return nn.Sequential(OrderedDict(pts_backbone=model.pts_backbone, pts_neck=model.pts_neck, bbox_head=head))


def _from_pillar_features(
    model: CenterPoint, graph_name: str, fast_inputs: tuple[str, ...] = (), accelerated: nn.Module | None = None
) -> list[Stage]:
    """The stages after the encoder. `fast_inputs` enter the graph in half precision and channels last."""

    def scatter(context: StageContext) -> dict[str, torch.Tensor]:
        features = context["pillar_features"].flatten(1)
        return {"spatial_features": paint_canvas(features, context["cell_pillars"], model.grid)}

    return [
        TorchStage("scatter", scatter),
        GraphStage(
            graph_name,
            dense_network(model),
            inputs=("spatial_features",),
            outputs=HeadMaps._fields,
            half_borders=fast_inputs,
            channels_last=fast_inputs,
            accelerated=accelerated,
            loaded_by=NODE if model.layout == "autoware" else None,
        ),
        TorchStage("decode", partial(_decode, model)),
    ]


def _voxelize(model: CenterPoint, context: StageContext, fixed: bool = False) -> dict[str, torch.Tensor]:
    points = model.features_of(context["points"])
    rows = pillar_rows(points, model.grid, model.points_per_pillar, model.max_pillars, fixed, model.decorations)
    return rows._asdict()


def _decode(model: CenterPoint, context: StageContext) -> dict[str, Any]:
    maps = HeadMaps(*(context[name] for name in HeadMaps._fields))
    if model.layout == "autoware":
        maps = maps_from_node(maps)
    if maps.heatmap.is_cuda:
        from stagecast.models.centerpoint.decode_kernels import decode_boxes

        boxes, count = decode_boxes(model.coder, maps, context["pillar_count"])
    else:
        boxes = model.coder.decode(maps)
        # A frame without pillars has no boxes. The product keeps the count a tensor, as on the GPU.
        count = len(boxes["scores"]) * (context["pillar_count"] > 0)
    return {**boxes, "box_count": count}
