"""A model of your own: two graphs, with glue before and between them."""

import torch

from stagecast import GraphStage, TorchStage


class Net(torch.nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.encoder = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.BatchNorm1d(width), torch.nn.ReLU())
        self.head = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.GELU(), torch.nn.Linear(width, 3))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        """The reference that the deployed stages are compared with."""
        features = self.encoder(x - x.mean())
        return {"scores": self.head(features[x[:, 0] > 0])}

    def build_stages(self) -> list[GraphStage | TorchStage]:
        return [
            TorchStage("center", lambda context: {"centered": context["x"] - context["x"].mean()}),
            GraphStage(
                "encoder",
                self.encoder,
                inputs=("centered",),
                outputs=("features",),
                onnx_dynamic_axes={"centered": {0: "rows"}},
            ),
            # How many rows pass depends on the values, which is what a graph cannot express.
            TorchStage("select", lambda context: {"selected": context["features"][context["x"][:, 0] > 0]}),
            GraphStage(
                "head",
                self.head,
                inputs=("selected",),
                outputs=("logits",),
                onnx_dynamic_axes={"selected": {0: "kept"}},
                output_fields=(("logits", "scores"),),
            ),
        ]


def samples() -> list[dict[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    return [{"x": torch.randn(rows, 8, generator=generator)} for rows in range(40, 120, 10)]
