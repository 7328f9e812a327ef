"""Images as every reader gives them: Pillow's, in 8-bit RGB."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional

from stagecast.errors import DataError

THUMBNAIL_SIDE = 48
# The thumbnails of an image and of a resized copy correlate at least this well. A photograph cropped by 5% does not.
LEAST_CORRELATION = 0.985


def open_image(file: Path | IO[bytes], origin: object, upright: bool = False) -> Image.Image:
    """`upright` applies the EXIF orientation. A camera's intrinsics describe the pixels as they are stored."""
    try:
        with Image.open(file, formats=["JPEG", "PNG"]) as image:
            image.load()
            return _in_rgb(ImageOps.exif_transpose(image) if upright else image)
    except FileNotFoundError:
        raise DataError(f"{origin} does not exist.") from None
    except Image.UnidentifiedImageError:
        raise DataError(f"{origin} is damaged, or is neither JPEG nor PNG. Replace or remove it.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"{origin} cannot be decoded: {error}. Replace or remove it.") from error


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # what lies under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def as_batch(images: Sequence[Image.Image]) -> torch.Tensor:
    """[images, 3, height, width], from 0 to 1."""
    sizes = {image.size for image in images}
    if len(sizes) > 1:
        listed = " and ".join(f"{width} x {height}" for width, height in sorted(sizes))
        raise DataError(f"its images are {listed}, so they make no one tensor. Resize them in data.transform.")
    pixels = torch.from_numpy(np.stack([np.atleast_3d(np.asarray(image)) for image in images]))
    return pixels.permute(0, 3, 1, 2).contiguous() / 255


def first_image(inputs: Mapping[str, Any]) -> torch.Tensor | None:
    """[channels, height, width], from the largest entry that looks like images: masks and matrices are smaller."""
    found = []
    for tensor in inputs.values():
        if not isinstance(tensor, torch.Tensor) or tensor.ndim < 3 or not tensor.numel():
            continue
        pixels = tensor.reshape(-1, *tensor.shape[-3:])[0]
        if pixels.shape[0] in (1, 3):
            found.append(pixels)
        elif pixels.shape[-1] in (1, 3):
            found.append(pixels.movedim(-1, 0))
    if not found:
        return None
    largest = max(found, key=torch.numel)
    return largest.float().nan_to_num(0, 0, 0).cpu()


def resized_size(image: Image.Image, inputs: Mapping[str, Any]) -> tuple[int, int] | None:
    """The width and height at which `inputs` show the whole image. None if it was cropped, padded or mirrored."""
    pixels = first_image(inputs)
    if pixels is None:
        return None
    _, height, width = pixels.shape
    side = min(THUMBNAIL_SIDE, min(*image.size, height, width) // 2 + 1)
    original = as_batch([image.resize((width, height), Image.Resampling.BILINEAR)])[0]
    # In grey, since a transform may scale the channels or swap them.
    greys = [functional.adaptive_avg_pool2d(each, side).mean(dim=0).flatten() for each in (original, pixels)]
    correlation = torch.corrcoef(torch.stack(greys))[0, 1]  # NaN for a blank image, which shows no crop
    return None if correlation < LEAST_CORRELATION else (width, height)
