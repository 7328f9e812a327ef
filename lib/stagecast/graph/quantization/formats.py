"""The 8-bit formats, and scales for them. Quantization is symmetric."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

# Below this fp16 has fewer than five bits, so rounding a scale up would waste part of the format's range.
SMALLEST_HALF_SCALE = 2.0**-20


@dataclass(frozen=True)
class Format:
    dtype: type
    largest: float

    def scale(self, peak: np.ndarray | float) -> np.ndarray:
        """The scale that maps `peak` to the format's largest value. It is always positive.

        Where fp16 has the range, it is rounded up to a value that fp16 holds exactly, so that its layer can be in fp16.
        """
        exact = np.asarray(peak, np.float32) / np.float32(self.largest)
        exact = np.where(exact > 0, np.maximum(exact, np.finfo(np.float32).smallest_normal), 1).astype(np.float32)
        fits = (exact >= SMALLEST_HALF_SCALE) & (exact < np.finfo(np.float16).max)
        half = np.where(fits, exact, 1).astype(np.float16)
        rounded_up = np.where(half < exact, np.nextafter(half, np.float16(np.inf)), half)
        return np.where(fits, rounded_up, exact)

    def quantize(self, scaled: np.ndarray) -> np.ndarray:
        clipped = scaled.clip(-self.largest, self.largest)
        return (clipped.round() if self.dtype is np.int8 else clipped).astype(self.dtype)


FORMATS = {"int8": Format(np.int8, 127), "fp8": Format(ml_dtypes.float8_e4m3fn, 448)}
INT8_LEVELS = int(FORMATS["int8"].largest)  # on each side of zero
