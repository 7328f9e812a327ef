"""Small models on which a verdict can go wrong: honest ones with ordinary habits, and ones with a planted fault."""

import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional

from stagecast import GraphStage, TorchStage

ROWS = {"x": {0: "rows"}}


def rows(least=20):
    return [{"x": torch.randn(least + number, 8)} for number in range(12)]


def positive_rows():
    return [{"x": torch.rand(20 + number, 8) + 0.1} for number in range(12)]


def images():
    return [{"x": torch.randn(1, 3, 32 + 4 * (number % 4), 48 + 4 * (number % 3))} for number in range(12)]


def times():
    nows = [torch.tensor(1.7e9 + number, dtype=torch.float64) for number in range(4)]
    return [{"stamps": now - torch.rand(20).double(), "now": now} for now in nows]


class OnRows(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.net = nn.Linear(8, width)


class Normalize(nn.Module):
    def forward(self, x):
        return x / (x.sum(-1, keepdim=True) + 1e-8)


class Epsilon(OnRows):
    def __init__(self):
        super().__init__()
        self.prepare = nn.Sequential(nn.ReLU(), Normalize())

    def forward(self, x):
        return self.net(self.prepare(x))


class Azimuth(nn.Module):
    def forward(self, x):
        return torch.atan2(x[:, 1], x[:, 0])


class Pyramid(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 8, 3, padding=1)

    def forward(self, x):
        x = super().forward(x)
        return x + functional.interpolate(functional.adaptive_avg_pool2d(x, 3), x.shape[2:])


class ValueBranch(OnRows):
    def forward(self, x):
        return self.net(x / 255 if x.abs().max() > 10 else x)


class SizeBranch(OnRows):
    def forward(self, x):
        return self.net(x / 10 if x.shape[0] > 100 else x)


class TimeLags(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(1, 4)

    def forward(self, stamps, now):
        return self.net((now - stamps).float()[:, None])


class ReversedChannels(OnRows):
    """Its 2,000 shares are all tiny."""

    def __init__(self):
        super().__init__(2000)

    def forward(self, x):
        return {"shares": self.net(x).softmax(-1)}

    def build_stages(self):
        graph = GraphStage("net", nn.Sequential(self.net, nn.Softmax(-1)), ("x",), ("shares",), onnx_dynamic_axes=ROWS)
        return [TorchStage("prepare", lambda context: {"x": context["x"].flip(1)}), graph]


class BoxesWithVelocity(OnRows):
    """`glue` is honest, or spoils the velocity, or loses it. It always reverses the boxes' order."""

    def __init__(self, glue):
        super().__init__(10)
        self.glue = glue

    def decode(self, raw):
        boxes = torch.cat([raw[:, :3] * 30, raw[:, 3:6].abs() + 1, raw[:, 6:7]], 1)
        labels = torch.zeros(len(raw), dtype=torch.long)
        return {"boxes": boxes, "scores": raw[:, 7].sigmoid(), "labels": labels, "velocity": raw[:, 8:]}

    def forward(self, x):
        return self.decode(self.net(x))

    def build_stages(self):
        return [GraphStage("net", self.net, ("x",), ("raw",), onnx_dynamic_axes=ROWS)]

    def assemble_predictions(self, fields):
        predictions = self.decode(fields["raw"].flip(0))
        if self.glue == "spoils":
            predictions["velocity"] = -predictions["velocity"]
        if self.glue == "loses":
            del predictions["velocity"]
        return predictions


class LosesRareClass(OnRows):
    def forward(self, x):
        return {"labels": (self.net(x)[:, 0] > 1.7).long()}

    def build_stages(self):
        return [GraphStage("net", self.net, ("x",), ("raw",), onnx_dynamic_axes=ROWS)]

    def assemble_predictions(self, fields):
        return {"labels": torch.zeros(len(fields["raw"]), dtype=torch.long)}


class PixelsAndScores(nn.Module):
    def __init__(self, is_planted=False):
        super().__init__()
        self.stem, self.box, self.score = nn.Linear(8, 64), nn.Linear(64, 4), nn.Linear(64, 4)
        self.transforms = [negate_scores] if is_planted else []

    def forward(self, x):
        hidden = self.stem(x).relu()
        return {"rows": torch.cat([self.box(hidden).sigmoid() * 640, (self.score(hidden) * 6).sigmoid()], 1)}

    def build_stages(self):
        return [GraphStage("net", self, ("x",), ("rows",), onnx_dynamic_axes=ROWS, onnx_transforms=self.transforms)]


def negate_scores(model):
    for weight in (each for each in model.graph.initializer if "score" in each.name):
        weight.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(weight), weight.name))
    return model


class GivesNan(OnRows):
    def forward(self, x):
        return self.net(x) * torch.nan

    def build_stages(self):
        graph = GraphStage("net", self.net, ("x",), ("raw",), onnx_dynamic_axes=ROWS)
        return [graph, TorchStage("scale", lambda context: {"y": context["raw"] * torch.nan})]

    def assemble_predictions(self, fields):
        return {"y": fields["y"]}


class InUnits(nn.Module):
    """The same network, with its output in other units or beside larger columns."""

    def __init__(self, times=1.0, plus=0.0, beside=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
        self.times, self.plus, self.beside = times, plus, beside

    def forward(self, x):
        y = self.body(x) * self.times + self.plus
        return torch.cat([x * self.beside, y], dim=1) if self.beside else y


class Crashes(OnRows):
    def forward(self, x):
        import ctypes

        return ctypes.string_at(0)
