"""A sample's image as the background of a picture."""

import base64
import io

import numpy as np
import torch
from PIL import Image, ImageColor

from stagecast.verify.picture import Picture, class_colour
from stagecast.verify.task import Predictions

LONGEST_SIDE = 640


def image_of(sample: Predictions) -> Image.Image | None:
    """The first entry that looks like images, stretched to undo its normalization. Of a batch, the first."""
    for tensor in sample.values():
        if not isinstance(tensor, torch.Tensor) or tensor.ndim < 3 or not tensor.numel():
            continue
        pixels = tensor.reshape(-1, *tensor.shape[-3:])[0].float().nan_to_num(0, 0, 0).cpu()
        if pixels.shape[0] in (1, 3):
            pixels = pixels.movedim(0, -1)
        if pixels.shape[-1] in (1, 3):
            stretched = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-30)
            return Image.fromarray((255 * stretched).byte().expand(-1, -1, 3).contiguous().numpy())
    return None


def with_mask(image: Image.Image, labels: np.ndarray, differs: np.ndarray) -> Image.Image:
    palette = np.array([ImageColor.getrgb(class_colour(label)) for label in range(labels.max(initial=0) + 1)], np.uint8)
    mask = Image.fromarray(palette[labels.clip(0)]).resize(image.size, Image.Resampling.NEAREST)
    blended = Image.blend(image, mask, 0.5)
    blended.paste("red", mask=Image.fromarray(differs).resize(image.size, Image.Resampling.NEAREST))
    return blended


def picture_of(image: Image.Image) -> Picture:
    """Its coordinates are the image's pixels."""
    small, stream = image.copy(), io.BytesIO()
    small.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    small.save(stream, "JPEG")
    return Picture(width=image.width, height=image.height, background=base64.b64encode(stream.getvalue()).decode())
