"""Other people's networks, as their libraries build them, each with its classifier."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

CAMERAS, SIZE = 6, (256, 704)  # what BEVFusion's camera branch takes of nuScenes
CROP = (128, 352)
SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}


@dataclass(frozen=True)
class Network:
    build: Callable[[], torch.nn.Module]
    size: tuple[int, int] = SIZE
    argument: str = "x"
    held_out: bool = False  # no rewrite was chosen by looking at its profile


def _torchvision(name: str) -> torch.nn.Module:
    import torchvision

    return torchvision.models.get_model(name)


def _timm(name: str, **options: Any) -> torch.nn.Module:
    import timm

    return timm.create_model(name, **options)


def _transformers(family: str, **options: Any) -> torch.nn.Module:
    import transformers

    config = getattr(transformers, f"{family}Config")(num_labels=1000, **options)
    return getattr(transformers, f"{family}ForImageClassification")(config)


NETWORKS = {
    "resnet50": Network(partial(_torchvision, "resnet50")),
    "swin_t": Network(partial(_torchvision, "swin_t")),
    "efficientnet_b0": Network(partial(_timm, "efficientnet_b0")),
    "convnext_tiny": Network(partial(_timm, "convnext_tiny")),
    "vit_small": Network(partial(_timm, "vit_small_patch16_224", img_size=SIZE)),
    "dinov2_small": Network(partial(_transformers, "Dinov2", image_size=518, **SMALL), (252, 700), "pixel_values"),
    "segformer_b0": Network(partial(_transformers, "Segformer"), argument="pixel_values"),
    "pvt_v2_b1": Network(partial(_timm, "pvt_v2_b1")),
    "resnext50": Network(partial(_torchvision, "resnext50_32x4d")),
    "regnet_y_1_6gf": Network(partial(_torchvision, "regnet_y_1_6gf"), held_out=True),
    "mobilenet_v3_large": Network(partial(_torchvision, "mobilenet_v3_large"), held_out=True),
    "deit_small": Network(
        partial(_transformers, "DeiT", image_size=SIZE, **SMALL), argument="pixel_values", held_out=True
    ),
}


def build(name: str) -> torch.nn.Module:
    return NETWORKS[name].build()


def samples(name: str, frames: int = 2) -> list[dict[str, torch.Tensor]]:
    """Each camera sees a seeded crop of one of scikit-learn's two photographs."""
    from sklearn.datasets import load_sample_images

    network, draws = NETWORKS[name], random.Random(0)
    photos = [torch.tensor(photo).permute(2, 0, 1) / 64 - 2 for photo in load_sample_images().images]

    def camera_image() -> torch.Tensor:
        photo = draws.choice(photos)
        top, left = (draws.randrange(side - crop) for side, crop in zip(photo.shape[1:], CROP, strict=True))
        crop = photo[None, :, top : top + CROP[0], left : left + CROP[1]]
        return functional.interpolate(crop, network.size, mode="bilinear")

    return [{network.argument: torch.cat([camera_image() for _ in range(CAMERAS)])} for _ in range(frames)]
