"""The encoder and the head as graphs: flat inputs, with one name for each axis that they share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stagecast import Capacity, GraphStage
from stagecast.lidar.levels import Level
from stagecast.models.ptv3.fused import FusedLayers
from stagecast.models.ptv3.network import PLAIN, Encoder, Layers, SegmentationHead

FEATURES = "voxel_features"
OUTPUTS = ("pred_labels", "pred_probs")
_BLOCK_TABLES = ("neighbours", "windows", "places")

Table = tuple[str, int]  # a field of Level, and the level's number


def table_name(field: str, number: int) -> str:
    return f"{field}_{number}"


class _OnTables(nn.Module):
    """A network with flat inputs: its feature tensors, then one tensor for each of `tables`."""

    def __init__(self, network: nn.Module, tables: Sequence[Table], depth: int, run: Layers) -> None:
        super().__init__()
        self.network = network
        self.tables = tables
        self.depth = depth
        self.run = run

    def forward(self, *inputs: torch.Tensor) -> Any:
        count = len(inputs) - len(self.tables)
        given: dict[Table, Any] = dict(zip(self.tables, inputs[count:], strict=True))
        # A table that this graph does not read is None.
        levels = [Level._make(given.get((field, number)) for field in Level._fields) for number in range(self.depth)]
        self.run.begin(inputs[0].device)
        if isinstance(self.network, Encoder):
            return self.network(inputs[0], levels, self.run)
        return self.run.classify(self.network(inputs[:count], levels, self.run))


def declare_graphs(encoder: Encoder, head: SegmentationHead, window: int) -> list[GraphStage]:
    depth = len(encoder.blocks)
    skips = {f"point_feat_{number}": number for number in range(depth)}
    fused = FusedLayers()  # one for both, so that their CUDA graphs share working memory

    def stage(
        name: str,
        network: Encoder | SegmentationHead,
        inputs: dict[str, int],
        outputs: dict[str, int],
        links: list[Table],
    ) -> GraphStage:
        """`inputs` and `outputs` give each feature tensor's level. `links` are the tables that no block reads."""
        attending = [number for number, blocks in enumerate(network.blocks) if len(blocks)]  # type: ignore[arg-type]
        tables = [*links, *((field, number) for number in attending for field in _BLOCK_TABLES)]
        axes = {tensor: {0: f"voxels_{number}"} for tensor, number in (inputs | outputs).items()}
        return GraphStage(
            name,
            _OnTables(network, tables, depth, PLAIN),
            inputs=(*inputs, *(table_name(*table) for table in tables)),
            outputs=tuple(outputs),
            onnx_dynamic_axes=axes | {table_name(*table): _axes(*table) for table in tables},
            capacities={f"window_size_{number}": Capacity(window) for number in attending},
            half_borders=tuple(skips),
            accelerated=_OnTables(network, tables, depth, fused),
        )

    children = [("children", number) for number in range(1, depth)]
    parents = [("parents", number) for number in range(depth - 1)]
    stem = [("stem_neighbours", 0)] if encoder.stem.is_sparse else []
    return [
        stage("encoder", encoder, {FEATURES: 0}, skips, [*stem, *children]),
        stage("seg3d_head", head, skips, dict.fromkeys(OUTPUTS, 0), parents),
    ]


def _axes(field: str, number: int) -> dict[int, str]:
    if field == "windows":
        return {1: f"window_count_{number}", 2: f"window_size_{number}"}
    voxel_axis = 1 if field == "places" else 0
    return {voxel_axis: f"voxels_{number}"}
