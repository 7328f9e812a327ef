"""Small models and samples that tests deploy."""

import math

import torch
from torch import nn

from stagecast import Capacity, GraphStage, TorchStage


def rows():
    return [{"x": torch.randn(count, 8)} for count in range(20, 100, 10)]


def same_rows():
    return [{"x": torch.randn(16, 8)} for _ in range(4)]


def near_300():
    return [{"x": torch.tensor([300, -300] * 4) + 20 * torch.randn(16, 8)} for _ in range(4)]


def cells():
    return [{"x": torch.randn(64, 8), "yx": torch.randint(1440, (64, 2)).float()} for _ in range(4)]


def far_points():
    centers = [100 + 10 * torch.rand(64, 8) for _ in range(4)]
    return [{"xyz": each + 0.1 * torch.randn(64, 8), "centers": each} for each in centers]


def long_rows():
    return [{"x": torch.randn(5000)} for _ in range(2)]


def tokens():
    return [{"x": torch.randint(1000, (4, 16))} for _ in range(2)]


def mlp(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 8))


class OneGraph(nn.Module):
    """`options` are fields of its GraphStage."""

    def __init__(self, **options):
        super().__init__()
        self.body, self.options = self.make_body(), options

    def make_body(self):
        return mlp()

    def build_stages(self):
        return [
            GraphStage(
                "body",
                self.body,
                ("x",),
                ("y",),
                onnx_dynamic_axes={"x": {0: "rows"}, "y": {0: "rows"}},
                **self.options,
            )
        ]


class Overflowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.up, self.down, self.after = mlp(), nn.Linear(8, 16), nn.Linear(16, 8), mlp()
        self.up.weight.data *= 3e5
        self.down.weight.data /= 3e5

    def forward(self, x):
        return self.after(self.down(self.up(self.before(x).tanh()).relu()).tanh())


class HandWrittenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.after = nn.Linear(8, 8), mlp()
        self.mix.weight.data = torch.eye(8)

    def forward(self, x):
        x = self.mix(x)
        centered = x - x.mean(-1, keepdim=True)
        return self.after(centered / (centered.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt())


class FloatIndex(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, yx):
        return {"features": self.body(x), "index": (yx[:, 0] * 1440 + yx[:, 1]).long()}


class Offsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, xyz, centers):
        return centers + self.body(10 * (xyz - centers))


class _BakedSize(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(int(x.shape[0]), -1))


class BakedSize(OneGraph):
    def make_body(self):
        return _BakedSize(8, 8)


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.5)


class NoisyGlue(OneGraph):
    def build_stages(self):
        return [*super().build_stages(), TorchStage("noise", lambda context: {"z": torch.rand_like(context["y"])})]


class Sorting(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, x):
        return x.argsort() if self.count == len(x) else x.topk(self.count).values


class WrongGlue(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x - 1)

    def build_stages(self):
        return [
            TorchStage("shift", lambda context: {"shifted": context["x"] + 1}),
            GraphStage("body", self.body, ("shifted",), ("y",), onnx_dynamic_axes={"shifted": {0: "rows"}}),
        ]


class TwoOutputs(nn.Module):
    def __init__(self, **caveats):
        super().__init__()
        self.first, self.second, self.caveats = mlp(), mlp(), caveats

    def forward(self, x):
        return {"a": self.first(x), "b": self.second(x)}


class Pooling(nn.Module):
    """Fixed-shape glue on both sides of a graph. With `waits`, the second part needs the host."""

    def __init__(self, waits=False):
        super().__init__()
        self.body, self.waits = mlp(), waits
        self.input_padding = {"x": math.nan}

    def forward(self, x):
        return {"total": self.body(x).sum(0) / 100}

    def build_stages(self):
        def pool(context):
            real = ~context["x"][:, :1].isnan()
            kept = context["y"][real[:, 0]] if self.waits else torch.where(real, context["y"], 0)
            return {"total": kept.sum(0) / 100}

        return [
            GraphStage(
                "body",
                self.body,
                ("x",),
                ("y",),
                onnx_dynamic_axes={"x": {0: "rows"}, "y": {0: "rows"}},
                capacities={"rows": Capacity(7000)},
            ),
            TorchStage("pool", pool),
        ]

    def assemble_predictions(self, fields):
        return {"total": fields["total"]}


def _use_a_plugin(model):
    node = next(node for node in model.graph.node if node.op_type == "Relu")
    node.op_type, node.domain = "FancyRelu", "acme"
    model.opset_import.add(domain="acme", version=1)
    return model


def with_plugin(fallbacks=("onnx",)):
    return OneGraph(onnx_transforms=[_use_a_plugin], torch_fallback_backends=fallbacks)


class Huge(nn.Module):
    """2.15 GiB of weights."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(torch.full((4_500_000, 64), 0.25 + i)) for i in range(2)
        )
        self.head = nn.Linear(64, 8)

    def forward(self, x):
        return self.head(self.tables[0](x) * self.tables[1](x))


class Classifier(nn.Module):
    classes = tuple(f"=class<b>{number}" for number in range(8))

    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        logits = self.body(x)
        return {"=1+<img src=x onerror=alert(1)>": logits, "labels": logits.argmax(dim=1)}


class OtherNames(Classifier):
    def forward(self, x):
        values = self.body(x)
        return {"bboxes": values[:, :7], "scores": values[:, 7], "labels": values.argmax(dim=1)}


def labelled_rows(count=40):
    """The labels are what the seeded Classifier gives."""
    model = Classifier()
    return [{"x": (x := 3 * torch.randn(500, 8)), "labels": model(x)["labels"].numpy()} for _ in range(count)]


def accuracy(predictions, labels):
    return (predictions["labels"] == torch.as_tensor(labels)).float().mean()


class Amplifier(nn.Module):
    """It overflows on `same_rows`, but not on `tiny_rows`."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.after = nn.Linear(8, 16, bias=False), nn.Linear(16, 8), mlp()
        self.up.weight.data *= 1.5e5
        self.down.weight.data /= 1e3

    def forward(self, x):
        return self.after(self.down(self.up(x)) / 150)


def tiny_rows():
    return [{"x": 0.01 * torch.randn(16, 8)}]


class Loud(nn.Module):
    """One input of `layers.4` is `loudness` times the rest. Its weights make up for that, but INT8's steps do not."""

    def __init__(self, loudness=300.0):
        super().__init__()
        hidden = [each for _ in range(3) for each in (nn.Linear(32, 32), nn.ReLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(32, 4))
        for layer in self.layers[::2]:
            nn.init.kaiming_normal_(layer.weight)
        self.amplify(loudness)

    @torch.no_grad()
    def amplify(self, loudness):
        self.layers[2].weight[0] *= loudness
        self.layers[2].bias[0] *= loudness
        self.layers[4].weight[:, 0] /= loudness

    def forward(self, x):
        return {"logits": self.layers(x)}

    def loss(self, samples):
        return sum(nn.functional.cross_entropy(self.layers(each["x"]), each["labels"]) for each in samples)


def quadrants(count=64, labelled=True):
    frames = [{"x": torch.randn(128, 32)} for _ in range(count)]
    return [
        each | {"labels": (each["x"][:, 0] > 0) * 2 + (each["x"][:, 1] > 0)} if labelled else each for each in frames
    ]


def top_accuracy(predictions, labels):
    return (predictions["logits"].argmax(dim=1) == labels).float().mean()


class Depth(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return {"depth": self.body(x).exp()}


class NamedRows(list):
    """The class of a row is the largest of its first three columns."""

    label_names = ("a", "b", "c")

    def __init__(self):
        super().__init__({"x": (x := torch.randn(50, 8)), "labels": x[:, :3].argmax(dim=1)} for _ in range(16))


class Renumbered(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.classes = classes

    def forward(self, x):
        return {"labels": x[:, [2, 0, 1]].argmax(dim=1)}


def row_pairs():
    return [{"before": rows, "after": rows + 0.002 * torch.randn_like(rows)} for rows in torch.rand(4, 64, 8)]


class Motion(nn.Module):
    """Each graph alone is accurate in fp16. The glue between them amplifies the first one's rounding."""

    def __init__(self):
        super().__init__()
        self.encoder = mlp()
        self.head = mlp()

    def forward(self, before, after):
        return {"flow": self.head(self.change(self.encoder(torch.stack([before, after]))))}

    def change(self, features):
        return (features[1] - features[0]) * 2000

    def build_stages(self):
        return [
            TorchStage("stack", lambda context: {"pair": torch.stack([context["before"], context["after"]])}),
            GraphStage("encoder", self.encoder, ("pair",), ("features",)),
            TorchStage("subtract", lambda context: {"change": self.change(context["features"])}),
            GraphStage("head", self.head, ("change",), ("flow",)),
        ]
