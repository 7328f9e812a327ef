"""DETR (Carion et al., ECCV 2020) as two graphs with glue between. Names follow facebook/detr-resnet-50's weights."""

import math
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

from stagecast import GraphStage, TorchStage

WIDTH, HEADS, LAYERS, QUERIES, CLASSES = 256, 8, 6, 100, 91


def named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        nn.init.constant_(self.bn3.weight, 0.1)  # or else seeded weights amplify rounding with each block
        shortcut = [nn.Conv2d(inputs, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width)]
        self.downsample = nn.Sequential(*shortcut if inputs != 4 * width else ())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu()


def resnet50() -> nn.Sequential:
    levels = {}
    for number, (inputs, width, depth) in enumerate([(64, 64, 3), (256, 128, 4), (512, 256, 6), (1024, 512, 3)]):
        first = Bottleneck(inputs, width, 2 if number else 1)
        levels[f"layer{number + 1}"] = nn.Sequential(first, *(Bottleneck(4 * width, width, 1) for _ in range(1, depth)))
    stem = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    return named(**stem, relu=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1), **levels)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        parts = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        heads = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
        return self.out_proj(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """Post-norm. Positions are added to queries and keys, but not to values."""

    def __init__(self, is_decoder: bool) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        if is_decoder:
            self.encoder_attn, self.encoder_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.fc1, self.fc2, self.final_layer_norm = nn.Linear(WIDTH, 2048), nn.Linear(2048, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor, positions: torch.Tensor, *keys_and_values: torch.Tensor) -> torch.Tensor:
        placed = x + positions
        x = self.self_attn_layer_norm(x + self.self_attn(placed, placed, x))
        if keys_and_values:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x + positions, *keys_and_values))
        return self.final_layer_norm(x + self.fc2(self.fc1(x).relu()))


class Transformer(nn.Module):
    def __init__(self, detr: "DETR") -> None:
        super().__init__()
        self.encoder, self.decoder = detr.model.encoder, detr.model.decoder
        self.queries = detr.model.query_position_embeddings
        self.classifier, self.regressor = detr.class_labels_classifier, detr.bbox_predictor.layers

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        for layer in self.encoder.layers:
            tokens = layer(tokens, positions)
        queries, keys = self.queries.weight[None], tokens + positions
        x = torch.zeros_like(queries)
        for layer in self.decoder.layers:
            x = layer(x, queries, keys, tokens)
        x = self.decoder.layernorm(x)
        first, second, last = self.regressor
        return self.classifier(x).softmax(dim=2), last(second(first(x).relu()).relu()).sigmoid()


def to_tokens(feature_map: torch.Tensor) -> dict[str, torch.Tensor]:
    """Each cell as a token, with sines and cosines of its row and then of its column."""
    (height, width), device = feature_map.shape[2:], feature_map.device
    steps = torch.arange(WIDTH // 2, device=device)

    def waves(count: int) -> torch.Tensor:
        angles = torch.arange(1, count + 1, device=device)[:, None] / (count + 1e-6) * 2 * math.pi
        return (angles / 10_000 ** (steps // 2 * 4 / WIDTH) + steps % 2 * (math.pi / 2)).sin()

    positions = torch.cat(torch.broadcast_tensors(waves(height)[:, None], waves(width)[None]), dim=2)
    return {"tokens": feature_map.flatten(2).transpose(1, 2), "positions": positions.flatten(0, 1)[None]}


class DETR(nn.Module):
    """For one image of any size: each query's `probabilities`, the last for no object, and its box.

    A box is its centre's x and y, its width and its height, as shares of the image's.
    """

    def __init__(self) -> None:
        super().__init__()
        encoder, decoder = (nn.ModuleList(Layer(is_decoder) for _ in range(LAYERS)) for is_decoder in (False, True))
        self.model = named(
            backbone=named(conv_encoder=named(model=resnet50())),
            input_projection=nn.Conv2d(2048, WIDTH, 1),
            query_position_embeddings=nn.Embedding(QUERIES, WIDTH),
            encoder=named(layers=encoder),
            decoder=named(layers=decoder, layernorm=nn.LayerNorm(WIDTH)),
        )
        self.class_labels_classifier = nn.Linear(WIDTH, CLASSES + 1)
        self.bbox_predictor = named(layers=nn.ModuleList(nn.Linear(WIDTH, width) for width in (WIDTH, WIDTH, 4)))

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        probabilities, boxes = Transformer(self)(**to_tokens(self.model[:2](image)))
        return {"probabilities": probabilities, "pred_boxes": boxes}

    def build_stages(self) -> list[GraphStage | TorchStage]:
        sizes = {"image": {2: "height", 3: "width"}, "feature_map": {2: "rows", 3: "columns"}}
        cells = {name: {1: "cells"} for name in ("tokens", "positions")}
        return [
            GraphStage("backbone", self.model[:2], ("image",), ("feature_map",), onnx_dynamic_axes=sizes),
            TorchStage("to_tokens", lambda context: to_tokens(context["feature_map"])),
            GraphStage(
                "transformer", Transformer(self), (*cells,), ("probabilities", "pred_boxes"), onnx_dynamic_axes=cells
            ),
        ]


def photos() -> list[dict[str, torch.Tensor]]:
    """scikit-learn's two photographs, a temple and then a flower, each in two sizes."""
    from sklearn.datasets import load_sample_images  # here, so that jobs which need only the model skip it

    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    images = [
        ((torch.tensor(photo) / 255 - mean) / deviation).permute(2, 0, 1) for photo in load_sample_images().images
    ]
    return [
        {"image": functional.interpolate(image[None], size, mode="bilinear", antialias=True)}
        for image, sizes in zip(images, [[(256, 384), (300, 450)], [(213, 320), (320, 416)]], strict=True)
        for size in sizes
    ]
