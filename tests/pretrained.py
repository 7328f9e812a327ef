"""Other people's models, as `transformers` builds them, with their trained weights."""

import pytest
import torch
from torch.nn import functional

DINO, BERT, DETR = "facebook/dinov2-small", "distilbert/distilbert-base-uncased", "facebook/detr-resnet-50"
SENTENCES = [
    "A cyclist waits at the red light.",
    "Two trucks block the left lane of the bridge, and the bus behind them has stopped.",
    "It rains.",
    "The parked car's door swings open as a child runs across the street.",
    "Nothing moves in the tunnel at night.",
    "After the roundabout, take the second exit and keep to the right.",
]


def dinov2():
    from transformers import Dinov2Model

    return Dinov2Model.from_pretrained(DINO)


def distilbert():
    from transformers import DistilBertModel

    return DistilBertModel.from_pretrained(BERT)


def detr():
    """On transformers' own ResNet, since timm needs torchvision. The backbone's keys are renamed to fit."""
    import safetensors.torch
    from huggingface_hub import hf_hub_download
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    weights = safetensors.torch.load_file(hf_hub_download(DETR, "model.safetensors"))
    renamed = {_resnet_key(key): value for key, value in weights.items() if "num_batches" not in key}
    model, missed = DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=renamed, output_loading_info=True
    )
    assert not missed["missing_keys"]
    return model


def _resnet_key(key):
    prefix, found, rest = key.partition("conv_encoder.model.")
    if not found:
        return key
    parts = rest.split(".")
    if not parts[0].startswith("layer"):
        place, layer = "embedder.embedder", parts[0]
    else:
        place, layer = f"encoder.stages.{int(parts[0][-1]) - 1}.layers.{parts[1]}", parts[2]
        if layer == "downsample":
            place, layer = f"{place}.shortcut", "conv" if parts[3] == "0" else "bn"
        else:
            place = f"{place}.layer.{int(layer[-1]) - 1}"
    return f"{prefix}{found}{place}.{'convolution' if layer.startswith('conv') else 'normalization'}.{parts[-1]}"


def photos(height, width):
    """scikit-learn's two photographs, and their mirror images."""
    from sklearn.datasets import load_sample_images

    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    images = [
        ((torch.tensor(photo) / 255 - mean) / deviation).permute(2, 0, 1) for photo in load_sample_images().images
    ]
    resized = [functional.interpolate(each[None], (height, width), mode="bilinear", antialias=True) for each in images]
    return [{"pixel_values": each} for image in resized for each in (image, image.flip(3))]


def sentences():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(BERT)
    return [
        {name: tokenizer(text, return_tensors="pt")[name] for name in ("input_ids", "attention_mask")}
        for text in SENTENCES
    ]


DATA = {
    "dinov2": {"target": "tests.pretrained:photos", "args": {"height": 224, "width": 224}},
    "distilbert": {"target": "tests.pretrained:sentences"},
    "detr": {"target": "tests.pretrained:photos", "args": {"height": 256, "width": 384}},
}


def use_pretrained(project, name, unit=None, **config):
    """`unit` is a scale and an offset for every output."""
    try:
        model = globals()[name]()
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    torch.save(model.state_dict(), project.folder / f"{name}.pt")
    settings = {"model": {"target": f"tests.pretrained:{name}"}, "checkpoint": f"{name}.pt", "data": DATA[name]}
    if unit:
        arguments = {"name": name, "scale": unit[0], "offset": unit[1]}
        settings |= {"model": {"target": "tests.pretrained:in_other_units", "args": arguments}, "task": "tensors"}
    project.configure(name, **settings | {"precisions": ["fp16"]} | config)
    return project


def in_other_units(name, scale, offset):
    def rescale(module, inputs, outputs):
        return {key: value * scale + offset for key, value in outputs.items()}

    model = globals()[name]()
    model.register_forward_hook(rescale)
    return model
