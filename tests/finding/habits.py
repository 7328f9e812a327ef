"""Small models with the habits of other people's code. None declares its stages."""

from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from stagecast import GraphStage, TorchStage

WIDTH = 256
ROWS = 200  # with which a layer of that width repays an engine


def rows(count=6, width=WIDTH, least=ROWS):
    return [{"x": torch.randn(least + 3 * number, width)} for number in range(count)]


def images():
    return [{"x": torch.randn(1, 3, 32 + 4 * number, 48 + 8 * (number % 3))} for number in range(6)]


def photos():
    return [{"x": (sample["x"] * 60 + 128).clamp(0, 255).byte().permute(0, 2, 3, 1)} for sample in images()]


def cameras():
    def intrinsics(number):
        return torch.tensor([[800.0 + number, 0, 320], [0, 790, 240], [0, 0, 1]])

    return [{"pixels": 480 * torch.rand(20 + number, 3), "k": intrinsics(number)} for number in range(6)]


def tracks():
    return [{"x": torch.randn(3 + number, 8 + number % 5, 4)} for number in range(6)]


def nested():
    def sample(x):
        return {"clouds": [x, x[:7].numpy()], "options": {"mode": "sum", "top": 2, "mask": None}, "token": str(len(x))}

    return [sample(each["x"]) for each in rows(width=8, least=20)]


def layer():
    return nn.Linear(WIDTH, WIDTH)


class OnImages(nn.Module):
    def __init__(self, normalization=None):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        if normalization == "by a hook":
            self.conv = nn.utils.weight_norm(self.conv)
        elif normalization:
            self.conv = nn.utils.parametrizations.weight_norm(self.conv)

    def forward(self, x):
        return self.conv(x)


class Bytes(OnImages):
    def forward(self, x):
        return self.conv(x.permute(0, 3, 1, 2).float() / 255)


class TaskList(OnImages):
    def forward(self, x):
        return [{"heat": part[:, :1], "size": part[:, 1:], "extra": None} for part in self.conv(x).chunk(2, 1)]


class Unproject(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 8)

    def forward(self, pixels, k):
        return self.net(pixels @ torch.inverse(k).T)


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.net = nn.GRU(4, 16, batch_first=True), nn.Linear(16, 2)

    def forward(self, x):
        return self.net(self.gru(x)[0])


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 6)

    def forward(self, clouds, options, scale=1):
        assert options["mask"] is None
        pooled = [getattr(self.net(cloud), options["mode"])(0) for cloud in clouds]
        return torch.stack(pooled).topk(options["top"]).values * scale


class Splat(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = layer()

    def forward(self, x):
        return x.new_zeros(2, WIDTH).index_put(((x[:, 0] > 0).long(),), self.net(x), accumulate=True)


class Unique(nn.Module):
    """Heavy layers on both sides of an operator that no engine has, with one activation for all."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third, self.fourth = layer(), layer(), layer(), layer()
        self.norm, self.drop, self.relu, self.tiny = nn.LayerNorm(WIDTH), nn.Dropout(), nn.ReLU(True), nn.Linear(4, 4)

    def forward(self, x):
        features = self.second(self.relu(self.first(x)))
        cells, owner = torch.unique(x[:, 0].long(), return_inverse=True)
        pooled = x.new_zeros(len(cells), WIDTH).index_add(0, owner, features)[owner]
        normed = self.norm(pooled)
        result = normed + self.fourth(self.relu(self.third(self.drop(normed))))
        return {"features": result, "code": self.tiny(self.relu(result[:, :4] * 2))}


Pair = namedtuple("Pair", ["left", "right"])


@dataclass
class Result:
    pair: Pair
    note: str


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = layer()

    def forward(self, x, negate=False):
        y = self.net(x).tanh()
        return Result(Pair(-y if negate else y, x), "done")


class Loop(nn.Module):
    """It keeps each call's result while it makes the next."""

    def __init__(self):
        super().__init__()
        self.step = Flagged()

    def forward(self, x):
        results = []
        for number in range(3 + int(x[0, 0] > 0)):
            x = x + self.step(x[: len(x)], negate=number == 1).pair.left
            results.append(self.step(x, negate=x[0, 1].item() > 100 and "very").pair.left)
        return torch.stack(results[:3])


class Fills(nn.Module):
    def __init__(self, source, result):
        super().__init__()
        self.net, self.source, self.result = layer(), source, result

    def forward(self, batch):
        batch[self.result] = self.net(batch[self.source]).relu()
        return batch


class BatchDict(nn.Module):
    """As OpenPCDet's detectors are."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([Fills("points", "pillars"), Fills("pillars", "canvas")])

    def forward(self, x):
        batch = {"points": x, "stamp": x[:, 0].double(), "frame": "lidar"}
        for stage in self.stages:
            stage(batch)
        return batch["canvas"][batch["stamp"] > 0].mean(0)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.rare = layer(), layer(), layer()

    def forward(self, x):
        features = self.first(x)
        if x.max() > 100:
            return self.rare(features)
        return features if x.min() < -100 else self.second(features)


class Windows(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.size = layer(), 1

    def forward(self, x):
        return self.net(x) / self.size


class SetsAttributes(nn.Module):
    """As the blocks of mmdetection's Swin are told their size."""

    def __init__(self):
        super().__init__()
        self.block = Windows()

    def forward(self, x):
        self.block.size = int((x[:, 0] > 0).sum())
        return self.block(x)


class Tracker(nn.Module):
    def __init__(self, decay=0.5):
        super().__init__()
        self.encode, self.fuse, self.decay, self.memory = layer(), layer(), decay, None

    def forward(self, x):
        features = self.encode(x)
        self.memory = features.mean(0) + (0 if self.memory is None else self.decay * self.memory)
        return self.fuse(functional.relu(features + self.memory))


class Streaming(nn.Module):
    """The same memory, in a declared pipeline."""

    def __init__(self, forgets=False):
        super().__init__()
        self.cell, self.forgets = nn.GRUCell(8, 16), forgets
        self.memory = torch.zeros(1, 16)

    def forward(self, x):
        self.memory = self.cell(x[:1], self.memory.to(x.device))
        return {"state": self.memory}

    def carried_entries(self):
        return {"memory": torch.zeros(1, 16)}

    def build_stages(self):
        def carry(context):
            return {"memory": context["state"] * (0.9 if self.forgets else 1)}

        return [
            TorchStage("first", lambda context: {"row": context["x"][:1]}),
            GraphStage("cell", self.cell, ("row", "memory"), ("state",)),
            TorchStage("carry", carry),
        ]

    def assemble_predictions(self, fields):
        return {"state": fields["state"]}


SCRIPTED = torch.jit.CompilationUnit("def doubled(x):\n    return x + x\n")


class Hazards(nn.Module):
    """A scripted function reads one layer's result, and another's input is overwritten right after its call."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third, self.fourth = layer(), layer(), layer(), layer()

    def forward(self, x):
        x = x[x[:, 0] > -100]
        early = self.first(x)
        hidden = self.second(early) + SCRIPTED.doubled(early)
        late = self.third(hidden)
        hidden.zero_()
        return self.fourth(late).cpu().numpy()
