"""A chain of Linear layers in several graphs, for the workflow benchmark. It runs on every release."""

from functools import reduce

import torch

from stagecast import GraphStage


class Chain(torch.nn.Module):
    def __init__(self, graphs: int, layers: int, width: int) -> None:
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block(layers, width) for _ in range(graphs))

    def build_stages(self) -> list[GraphStage]:
        numbered = enumerate(self.blocks)
        return [GraphStage(f"block{number}", block, [f"x{number}"], [f"x{number + 1}"]) for number, block in numbered]

    def forward(self, x0: torch.Tensor) -> torch.Tensor:
        return reduce(lambda x, block: block(x), self.blocks, x0)


class Block(torch.nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(layers))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x


def samples(width: int) -> list[dict[str, torch.Tensor]]:
    return [{"x0": torch.randn(64, width)} for _ in range(6)]
