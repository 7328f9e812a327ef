"""The range of each quantized tensor, from frames that stream past: once for its peaks, once for a histogram."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.errors import DataError
from stagecast.graph.passes.graph import export_graph
from stagecast.graph.passes.sessions import ExactSession
from stagecast.graph.quantization.formats import INT8_LEVELS
from stagecast.model.config import Quantization

BINS = 2048

Frames = Callable[[], Iterable[Mapping[str, np.ndarray]]]


class Observer:
    """Runs the fp32 graph with the named tensors as its outputs."""

    def __init__(self, graph: gs.Graph, names: Collection[str], frames: Frames) -> None:
        exposed = graph.copy()
        tensors = exposed.tensors()
        self._frames = frames
        self._inputs = [tensor.name for tensor in graph.inputs if tensor.name in names]
        self._outputs = [name for name in names if name not in self._inputs]
        exposed.outputs = [tensors[name] for name in self._outputs]
        self._session = ExactSession(export_graph(exposed)) if self._outputs else None

    def magnitudes(self) -> Iterator[tuple[str, np.ndarray]]:
        for number, frame in enumerate(self._frames()):
            values = list(self._session.run(frame)) if self._session else []
            values += [frame[name] for name in self._inputs]
            for name, value in zip([*self._outputs, *self._inputs], values, strict=True):
                if not np.isfinite(value).all():
                    raise DataError(f"tensor '{name}' is not finite in calibration frame {number}, so it has no range.")
                yield name, np.abs(value)
            del values, value  # before the next frame runs, so that only one is in memory


def histogram(magnitudes: np.ndarray, peak: float) -> np.ndarray:
    """Zeros are left out: they quantize exactly, and after a ReLU or on a sparse map they would outweigh the rest."""
    present = magnitudes[magnitudes > 0]
    bins = np.minimum(present / peak * BINS, BINS - 1).astype(np.int32)
    return np.bincount(bins, minlength=BINS)


def threshold(counts: np.ndarray, peak: float, options: Quantization) -> float:
    """The magnitude at which INT8 clips. Each method gives it as a share of the peak."""
    if not counts.any():
        return peak
    if options.calibration == "percentile":
        return peak * _percentile(counts, options.percentile)
    if options.calibration == "mse":
        return peak * _least_squares(counts)
    return peak * _least_divergence(counts)


def _percentile(counts: np.ndarray, percentile: float) -> float:
    """The upper edge of the bin that holds the percentile, so that this bin is not clipped."""
    last_bin = np.searchsorted(counts.cumsum(), counts.sum() * (percentile / 100))
    return (int(last_bin) + 1) / BINS


def _least_squares(counts: np.ndarray) -> float:
    centers = (np.arange(BINS) + 0.5) / BINS
    limits = np.linspace(1, 0, BINS // 8, endpoint=False)[:, None]
    clipping_error = (centers - limits) ** 2
    rounding_error = (limits / INT8_LEVELS) ** 2 / 12
    errors = np.where(centers > limits, clipping_error, rounding_error)
    return float(limits[(errors @ counts).argmin(), 0])


def _least_divergence(counts: np.ndarray) -> float:
    """Entropy calibration, by ONNX Runtime's code."""
    from onnxruntime.quantization.calibrate import HistogramCollector

    # It takes signed values, so the bins are mirrored. Its time grows with their number, so pairs are merged first.
    merged = counts.reshape(-1, 2).sum(axis=1)
    signed = np.concatenate([merged[::-1], merged])
    edges = np.linspace(-1, 1, BINS + 1, dtype=np.float32)
    levels = 2 * INT8_LEVELS + 1
    collector = HistogramCollector("entropy", True, BINS, levels, percentile=100, scenario="same")
    _, upper = collector.get_entropy_threshold((signed, edges, edges[0], edges[-1]), levels)
    return float(upper)
