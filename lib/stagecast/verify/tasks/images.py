"""A sample's image as the background of a picture."""

import base64
import io

import numpy as np
from PIL import Image, ImageColor

from stagecast.model.images import first_image
from stagecast.verify.picture import Picture, class_colour
from stagecast.verify.task import Predictions

LONGEST_SIDE = 640


def image_of(sample: Predictions) -> Image.Image | None:
    """The sample's first image, stretched to the full range of brightness to undo its normalization."""
    if (pixels := first_image(sample)) is None:
        return None
    stretched = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-30)
    rgb = (255 * stretched).byte().expand(3, -1, -1)
    return Image.fromarray(rgb.movedim(0, -1).contiguous().numpy())


def with_mask(image: Image.Image, labels: np.ndarray, differs: np.ndarray) -> Image.Image:
    """The image tinted by class, except where the label is negative, and red where `differs`."""
    palette = np.array([ImageColor.getrgb(class_colour(label)) for label in range(labels.max(initial=0) + 1)], np.uint8)
    mask = Image.fromarray(palette[labels.clip(0)]).resize(image.size, Image.Resampling.NEAREST)
    blended = Image.blend(image, mask, 0.5)
    blended.paste(image, mask=Image.fromarray(labels < 0).resize(image.size, Image.Resampling.NEAREST))
    blended.paste("red", mask=Image.fromarray(differs).resize(image.size, Image.Resampling.NEAREST))
    return blended


def picture_of(image: Image.Image) -> Picture:
    """A picture with the image as its background, and the image's pixels as its coordinates."""
    small = image.copy()
    stream = io.BytesIO()
    small.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    small.save(stream, "JPEG")
    return Picture(width=image.width, height=image.height, background=base64.b64encode(stream.getvalue()).decode())
