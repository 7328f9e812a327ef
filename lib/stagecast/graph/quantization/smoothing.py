"""SmoothQuant (Xiao et al., ICML 2023): a Linear layer's large input channels are scaled down, and its weight up.

An activation has one scale, so one large channel coarsens all the others. A weight has a scale for each output.
"""

from collections.abc import Sequence

import numpy as np

from stagecast.graph.quantization.placement import Layer


def smoothing_factors(channel_peaks: np.ndarray, readers: Sequence[Layer], strength: float) -> np.ndarray:
    """What each input channel is multiplied by, for all the Linear layers that read one tensor."""
    weight_peaks = np.max([np.abs(layer.weight).max(axis=layer.output_axis) for layer in readers], axis=0)
    is_live = (channel_peaks > 0) & (weight_peaks > 0)
    if not is_live.any():
        return np.ones_like(channel_peaks)
    factors = weight_peaks ** (1 - strength) / np.where(is_live, channel_peaks, 1) ** strength
    # A channel that was always zero in calibration may not be later, so it gets a middling factor, not an extreme one.
    return np.where(is_live, factors, np.median(factors[is_live])).astype(np.float32)


def smoothed_weight(layer: Layer, factors: np.ndarray) -> np.ndarray:
    return np.asarray(layer.weight / np.expand_dims(factors, layer.output_axis))
