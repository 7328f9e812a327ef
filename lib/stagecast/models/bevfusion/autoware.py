"""The whole network as the one graph that Autoware's BEVFusion node loads, and the node's parameters."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import nn

from stagecast import Capacity, GraphStage, StageContext, TorchStage
from stagecast.errors import ConfigError
from stagecast.lidar.grid import first_points
from stagecast.lidar.sparse.tables import indices_of
from stagecast.model.config import Factory
from stagecast.model.stages import Stage
from stagecast.models.bevfusion.coder import Proposals
from stagecast.models.ros import grid_parameters, parameter_file

if TYPE_CHECKING:
    from stagecast.models.bevfusion.model import BEVFusion

NODE = "Autoware's BEVFusion node"
GRAPH = "bevfusion_lidar"
MOST_VOXELS = 256_000  # for which the plugin has room
INPUTS = ("voxels", "coors", "num_points_per_voxel")
OUTPUTS = Proposals._fields[:3]


class _WholeNetwork(nn.Module):
    def __init__(self, sparse: nn.Module, dense: nn.Module) -> None:
        super().__init__()
        self.sparse = sparse
        self.dense = dense

    def forward(self, voxels: torch.Tensor, coors: torch.Tensor, sizes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        indices = torch.cat([torch.zeros_like(coors[:, :1]), coors[:, 1:], coors[:, :1]], dim=1)  # from (z, y, x)
        means = voxels.sum(dim=1) / sizes[:, None]
        proposals = self.dense(self.sparse(means, indices))
        return tuple(proposals[: len(OUTPUTS)])


def node_stages(model: BEVFusion, sparse: GraphStage, dense: GraphStage) -> list[Stage]:
    """`sparse` is in the plugin form. The stages end with the fields that decoding reads."""

    def voxelize(context: StageContext) -> dict[str, torch.Tensor]:
        points = model.features_of(context["points"])
        padded, sizes, keys = first_points(points, model.grid, model.points_per_voxel)
        width, height, depth = model.grid.shape
        coors = indices_of(keys, (height, width, depth))[:, [3, 1, 2]]  # from (frame, y, x, z) to (z, y, x)
        return {
            **dict(zip(INPUTS, (padded, coors, sizes.int()), strict=True)),
            "voxel_count": sizes.new_full((), len(keys)),
        }

    graph = dataclasses.replace(
        sparse,
        name=GRAPH,
        module=_WholeNetwork(sparse.module, dense.module),
        inputs=INPUTS,
        outputs=OUTPUTS,
        onnx_dynamic_axes={name: {0: "voxels_num"} for name in INPUTS},
        capacities={"voxels_num": _voxel_capacity(model)},
        loaded_by=NODE,
        half_borders=(),
        channels_last=(),
        caveats=dict.fromkeys(OUTPUTS, "the node's outputs do not identify a proposal, so only the boxes are compared"),
    )
    return [TorchStage("voxelize", voxelize), graph]


def _voxel_capacity(model: BEVFusion) -> Capacity:
    """The node discards an engine whose profile is not the one in its parameters."""
    most = model.max_voxels[0]
    return Capacity(most, min=1, opt=max(most // 2, 1))


def node_tasks(model: BEVFusion) -> dict[str, Factory]:
    coder = model.coder
    args = {
        "origin": list(coder.origin),
        "cell_size": list(coder.cell_size),
        "score_threshold": coder.score_threshold,
        "rival_distance": model.box_selection.rival_distance,
    }
    return {GRAPH: Factory(target="stagecast.lidar.proposal_boxes:ProposalBoxes", args=args)}


def node_parameters(model: BEVFusion) -> dict[str, str]:
    """Planning asks for these, so that is when a model that the node cannot run is refused."""
    grid = model.grid
    voxels = _voxel_capacity(model)
    if max(model.max_voxels) > MOST_VOXELS:
        raise ConfigError(
            f"layout: autoware: the plugin of {NODE} holds {MOST_VOXELS:,} voxels a layer, but max_voxels has "
            f"{max(model.max_voxels):,}. Lower it, or use layout: stages."
        )
    parameters = {
        "class_names": [name.upper() for name in model.classes],
        "voxels_num": [voxels.min, voxels.opt, voxels.limit],
        **grid_parameters(grid),
        "num_proposals": model.bbox_head.proposals,
        "out_size_factor": round(model.coder.cell_size[0] / grid.voxel_size[0]),
        "max_points_per_voxel": model.points_per_voxel,
        "use_intensity": model.use_intensity,
        # The node declares its camera branch's parameters too, and with no camera it uses none of them.
        **{f"{axis}_bound": [1.0, 2.0, 1.0] for axis in "dxyz"},
        **{f"img_aug_scale_{axis}": 0.0 for axis in "xy"},
        **{f"{part}_{side}": 0 for part in ("raw_image", "roi", "features") for side in ("height", "width")},
        **dict.fromkeys(("num_cameras", "num_depth_features", "image_feature_channel", "image_feature_dim"), 0),
    }
    return {f"ml_package_{GRAPH}.param.yaml": parameter_file(parameters)}
