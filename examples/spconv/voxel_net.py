"""A network of spconv's own modules. stagecast converts a copy; this one stays the reference."""

import spconv.pytorch as spconv
import torch
from torch import nn

from stagecast.lidar.sparse import sparse_stages

GRID = [8, 24, 24]


class Residual(spconv.SparseModule):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key="fine")
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, x: spconv.SparseConvTensor) -> spconv.SparseConvTensor:
        y = self.conv(x)
        return y.replace_feature((self.norm(y.features) + x.features).relu())


class VoxelNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = spconv.SparseSequential(
            spconv.SubMConv3d(4, 16, 3, bias=False, indice_key="fine"),
            nn.BatchNorm1d(16),
            nn.ReLU(),
            Residual(16),
            spconv.SparseConv3d(16, 32, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm1d(32),
            nn.ReLU(),
            spconv.SubMConv3d(32, 8, 1),
        )

    def forward(self, features: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return self.layers(spconv.SparseConvTensor(features, indices, GRID, batch_size=1)).dense()

    def build_stages(self) -> list:
        return sparse_stages(
            "encoder", self, channels=4, inputs=("features", "indices"), outputs=("grid",), capacities=[2000]
        )


def samples() -> list[dict[str, torch.Tensor]]:
    cells = [(torch.rand(1, *GRID) < share).nonzero().int() for share in (0.02, 0.05, 0.1, 0.2)]
    return [{"features": torch.randn(len(indices), 4), "indices": indices} for indices in cells]
