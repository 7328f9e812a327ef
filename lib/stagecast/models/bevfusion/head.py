"""The TransFusion head: the heatmap's best peaks become queries, which attend to the map."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from stagecast.models.layers import NORM_EPSILON, conv3x3, initialize_branch

BRANCHES = {"center": 2, "height": 1, "dim": 3, "rot": 2, "vel": 2}


class Queries(NamedTuple):
    """Proposals lie along the last axis, best heatmap score first."""

    dense_heatmap: torch.Tensor  # [batch, classes, y, x] logits
    boxes: torch.Tensor  # [batch, 10, K]: x, y in cells; z; log length, width, height; sin, cos; vx, vy
    logits: torch.Tensor  # [batch, classes, K]
    peak_scores: torch.Tensor  # [batch, K]
    labels: torch.Tensor  # [batch, K]
    proposals: torch.Tensor  # [batch, K], the index into the flattened heatmap


def _pointwise(in_channels: int, hidden: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv1d(in_channels, hidden, 1, bias=False),
        nn.BatchNorm1d(hidden, eps=NORM_EPSILON),
        nn.ReLU(),
        nn.Conv1d(hidden, out_channels, 1),
    )


class DecoderLayer(nn.Module):
    """mmdetection3d's layer: post-norm, on [batch, tokens, channels]. Each attention adds positions to its inputs."""

    def __init__(self, channels: int, heads: int, feedforward: int) -> None:
        super().__init__()
        self.self_attn, self.cross_attn = (nn.MultiheadAttention(channels, heads, batch_first=True) for _ in range(2))
        # Peaks have the map's largest features. With the usual scale each query would attend to one other alone, and
        # a tie for the last proposal would move unrelated boxes.
        self.self_attn.in_proj_weight.data[: 2 * channels] *= 0.1
        self.ffn = nn.Sequential(nn.Linear(channels, feedforward), nn.ReLU(), nn.Linear(feedforward, channels))
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(channels) for _ in range(3))
        self.query_pos_encoding, self.key_pos_encoding = (self.position_encoding(channels) for _ in range(2))

    @staticmethod
    def position_encoding(channels: int) -> nn.Module:
        return _pointwise(2, channels, channels)

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, query_places: torch.Tensor, key_places: torch.Tensor
    ) -> torch.Tensor:
        position = self.query_pos_encoding(query_places).transpose(1, 2)
        key = key + self.key_pos_encoding(key_places).transpose(1, 2)
        query = self.attend(query, position, key)
        return self.norm3(query + self.ffn(query))

    def attend(self, query: torch.Tensor, position: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        placed = query + position
        query = self.norm1(query + self.self_attn(placed, placed, placed, need_weights=False)[0])
        return self.norm2(query + self.cross_attn(query + position, key, key, need_weights=False)[0])


class PlacedOnceLayer(DecoderLayer):
    """autoware-ml's layer. Positions are added once, and so are part of the residual too."""

    @staticmethod
    def position_encoding(channels: int) -> nn.Module:
        return nn.Sequential(nn.Conv1d(2, channels, 1), nn.ReLU(), nn.Conv1d(channels, channels, 1))

    def attend(self, query: torch.Tensor, position: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        query = query + position
        query = self.norm1(query + self.self_attn(query, query, query, need_weights=False)[0])
        return self.norm2(query + self.cross_attn(query, key, key, need_weights=False)[0])


DECODERS = {"mmdet3d": DecoderLayer, "autoware_ml": PlacedOnceLayer}


class PredictionHead(nn.Module):
    def __init__(self, channels: int, hidden: int, classes: int) -> None:
        super().__init__()
        widths = {**BRANCHES, "heatmap": classes}
        self.heads = nn.ModuleDict({name: _pointwise(channels, hidden, width) for name, width in widths.items()})
        for name in widths:
            initialize_branch(name, self.get_submodule(f"heads.{name}.3"))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {name: branch(x) for name, branch in self.heads.items()}


class TransFusionHead(nn.Module):
    """`filtered` says for each class whether only 3x3 maxima may be proposals."""

    cell_centers: torch.Tensor
    exempt: torch.Tensor  # [classes, y, x], the cells that may be proposals without being maxima
    barred: torch.Tensor | None  # the cells that may never be proposals

    def __init__(
        self,
        in_channels: int,
        map_shape: tuple[int, int],
        filtered: Sequence[bool],
        proposals: int,
        channels: int,
        heads: int,
        feedforward: int,
        branch_channels: int,
        shared_conv_norm_act: bool,
        border_peaks: bool | Literal["filtered"],
        norm_epsilon: float,
        decoder: str,
        predicts_top: bool,
    ) -> None:
        super().__init__()
        classes = len(filtered)
        self.proposals = proposals
        self.predicts_top = predicts_top
        # mmdetection3d's weights need the bare convolution: a ReLU would cut off half of its signed output.
        self.shared_conv = nn.Conv2d(in_channels, channels, 3, padding=1, bias=not shared_conv_norm_act)
        self.shared_norm = nn.BatchNorm2d(channels, eps=NORM_EPSILON) if shared_conv_norm_act else None
        self.heatmap_head = nn.Sequential(conv3x3(channels, channels), nn.Conv2d(channels, classes, 3, padding=1))
        initialize_branch("heatmap", self.heatmap_head[1])
        self.class_encoding = nn.Conv1d(classes, channels, 1)
        self.decoder = nn.ModuleList([DECODERS[decoder](channels, heads, feedforward)])
        self.prediction_heads = nn.ModuleList([PredictionHead(channels, branch_channels, classes)])

        y, x = torch.meshgrid(*(torch.arange(size) + 0.5 for size in map_shape), indexing="ij")
        self.register_buffer("cell_centers", torch.stack([x, y]).flatten(1)[None], persistent=False)
        exempt = torch.ones(classes, *map_shape, dtype=torch.bool)
        inner = slice(None) if border_peaks == "filtered" else slice(1, -1)  # border cells lack some neighbours
        exempt[torch.tensor(filtered), inner, inner] = False
        self.register_buffer("exempt", exempt, persistent=False)
        barred = exempt & torch.tensor(filtered)[:, None, None]
        self.register_buffer("barred", None if border_peaks else barred, persistent=False)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.eps = norm_epsilon

    def forward(self, x: torch.Tensor) -> Queries:
        features = self.shared_conv(x)
        if self.shared_norm:
            features = self.shared_norm(features).relu()
        dense_heatmap = self.heatmap_head(features)
        heat = dense_heatmap.detach().sigmoid()
        peaks = torch.where(self.exempt | (heat >= functional.max_pool2d(heat, 3, 1, 1)), heat, 0)
        if self.barred is not None:
            peaks = peaks.masked_fill(self.barred, 0)
        peak_scores, proposals = peaks.flatten(1).topk(self.proposals)

        cell_count = self.cell_centers.shape[2]
        labels = proposals // cell_count
        cells = proposals - labels * cell_count
        tokens = features.flatten(2).transpose(1, 2)
        query = tokens.gather(1, cells[:, :, None].expand(-1, -1, tokens.shape[2]))
        # This is `class_encoding` of the one-hot labels, as a look-up.
        query = query + functional.embedding(labels, self.class_encoding.weight[:, :, 0].t()) + self.class_encoding.bias
        places = self.cell_centers[0].t()[cells].transpose(1, 2)
        query = self.decoder[0](query, tokens, places, self.cell_centers)

        branches = self.prediction_heads[0](query.transpose(1, 2))
        branches["center"] = branches["center"] + places
        if self.predicts_top:
            branches["height"] = branches["height"] - branches["dim"][:, 2:].exp() / 2
        boxes = torch.cat([branches[name] for name in BRANCHES], dim=1)
        return Queries(dense_heatmap, boxes, branches["heatmap"], peak_scores, labels, proposals)
