"""Image and CompressedImage messages, as 8-bit RGB."""

import io
from typing import Any

import numpy as np
from PIL import Image

from stagecast.errors import DataError, choices
from stagecast.model.images import open_image

IMAGES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_CHANNELS = {"mono": 1, "rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}
_CHANNELS |= {f"bayer_{pattern}": 1 for pattern in ("rggb", "bggr", "gbrg", "grbg")}
# An encoding's layout, channels and bits.
_ENCODINGS = {f"{name}{bits}": (name, channels, bits) for name, channels in _CHANNELS.items() for bits in (8, 16)}
_ENCODINGS |= {
    "8UC1": ("mono", 1, 8),
    "uyvy": ("uyvy", 2, 8),
    "yuv422": ("uyvy", 2, 8),
    "yuyv": ("yuyv", 2, 8),
    "yuv422_yuy2": ("yuyv", 2, 8),
}
_FROM_YUV = np.array([[1.164, 0, 1.596], [1.164, -0.391, -0.813], [1.164, 2.018, 0]], np.float32)  # BT.601


def message_image(message: Any, origin: str) -> Image.Image:
    pixels, layout = _raw(message, origin) if hasattr(message, "encoding") else _decompressed(message, origin)
    if layout.startswith("bayer_"):
        pixels = _demosaiced(pixels[..., 0], layout.removeprefix("bayer_"))
    elif layout in ("uyvy", "yuyv"):
        pixels = _from_yuv(pixels, layout)
    elif layout == "mono":
        pixels = pixels[..., [0, 0, 0]]
    else:  # a camera's fourth channel is filler, not transparency
        pixels = pixels[..., [layout.index(colour) for colour in "rgb"]]
    return Image.fromarray(np.ascontiguousarray(pixels))


def _raw(message: Any, origin: str) -> tuple[np.ndarray, str]:
    if message.encoding not in _ENCODINGS:
        raise DataError(f"{origin}: the encoding '{message.encoding}' is not read. {choices('', _ENCODINGS)}")
    layout, channels, bits = _ENCODINGS[message.encoding]
    height, width = message.height, message.width
    value_bytes = bits // 8
    row_bytes = width * channels * value_bytes
    if not height or not width or message.step < row_bytes or len(message.data) != height * message.step:
        raise DataError(
            f"{origin} is damaged: {len(message.data):,} bytes in rows of {message.step:,} are no "
            f"{width} x {height} image in {message.encoding}. Check its publisher."
        )
    rows = message.data.reshape(height, message.step)[:, :row_bytes]
    high_bytes = rows.reshape(height, width, channels, value_bytes)[..., 0 if message.is_bigendian else -1]
    return high_bytes, layout


def _decompressed(message: Any, origin: str) -> tuple[np.ndarray, str]:
    """image_transport's `format` reads like `rgb8; jpeg compressed bgr8`.

    The first part is the camera's encoding. The second is that of the pixels that OpenCV compressed, which takes any
    pixels for BGR. So after `compressed rgb`, red and blue are swapped in the file.
    """
    pixels = np.asarray(open_image(io.BytesIO(message.data), f"{origin} ({message.format})"))
    encoding, _, compressed = message.format.partition(";")
    if encoding.startswith("bayer_") and encoding in _ENCODINGS and "bgr" not in compressed:
        return pixels, _ENCODINGS[encoding][0]
    return pixels, "bgr" if "compressed rgb" in compressed else "rgb"


def _demosaiced(mosaic: np.ndarray, pattern: str) -> np.ndarray:
    """Bilinear: a colour that a pixel lacks is the mean of its neighbours that have it."""
    height, width = mosaic.shape
    colours = np.tile(np.array(list(pattern)).reshape(2, 2), (height // 2 + 1, width // 2 + 1))[:height, :width]
    channels = []
    for colour in "rgb":
        is_known = colours == colour
        sums, counts = _neighbourhood_sums(mosaic * is_known), _neighbourhood_sums(is_known)
        channels.append(np.where(is_known, mosaic, (sums + counts // 2) // counts.clip(1)))
    return np.stack(channels, axis=2).astype(np.uint8)


def _neighbourhood_sums(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values.astype(np.uint16), 1)
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]


def _from_yuv(pixels: np.ndarray, layout: str) -> np.ndarray:
    """Two pixels side by side share their U and V."""
    luma, chroma = pixels[..., layout.index("y")], pixels[..., layout.index("u")]
    u, v = (chroma[:, first::2].repeat(2, axis=1) for first in (0, 1))
    centred = np.stack([luma.clip(16), u, v], axis=2) - np.array([16, 128, 128], np.float32)
    return (centred @ _FROM_YUV.T).round().clip(0, 255).astype(np.uint8)
