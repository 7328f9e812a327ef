"""The range of each quantized tensor, from frames that stream past: once for its peaks, once for a histogram."""

import contextlib
import io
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
        self._frames, self._inputs = frames, [tensor.name for tensor in graph.inputs if tensor.name in names]
        self._outputs = [name for name in names if name not in self._inputs]
        exposed.outputs = [tensors[name] for name in self._outputs]
        self._session = ExactSession(export_graph(exposed)) if self._outputs else None

    def magnitudes(self) -> Iterator[tuple[str, np.ndarray]]:
        for number, frame in enumerate(self._frames()):
            values = [*(self._session.run(frame) if self._session else ()), *(frame[name] for name in self._inputs)]
            for name, value in zip([*self._outputs, *self._inputs], values, strict=True):
                if not np.isfinite(value).all():
                    raise DataError(f"tensor '{name}' is not finite in calibration frame {number}, so it has no range.")
                yield name, np.abs(value)
            del values, value


def histogram(magnitudes: np.ndarray, peak: float) -> np.ndarray:
    """Zeros are left out: they quantize exactly, and after a ReLU or on a sparse map they would outweigh the rest."""
    present = magnitudes[magnitudes > 0]
    return np.bincount(np.minimum(present / peak * BINS, BINS - 1).astype(np.int32), minlength=BINS)


def threshold(counts: np.ndarray, peak: float, options: Quantization) -> float:
    """The magnitude at which INT8 clips."""
    if not counts.any():
        return peak
    return peak * (_least_squares(counts) if options.calibration == "mse" else _by_onnx_runtime(counts, options))


def _least_squares(counts: np.ndarray) -> float:
    centers, limits = (np.arange(BINS) + 0.5) / BINS, np.linspace(1, 0, BINS // 8, endpoint=False)[:, None]
    errors = np.where(centers > limits, (centers - limits) ** 2, (limits / INT8_LEVELS) ** 2 / 12)
    return float(limits[(errors @ counts).argmin(), 0])


def _by_onnx_runtime(counts: np.ndarray, options: Quantization) -> float:
    from onnxruntime.quantization.calibrate import HistogramCollector

    edges = np.linspace(0, 1, BINS + 1, dtype=np.float32)
    if options.calibration == "entropy":  # it takes signed values, and its time grows with the bins
        counts = counts.reshape(-1, 2).sum(axis=1)
        counts, edges = np.concatenate([counts[::-1], counts]), 2 * edges - 1
    else:
        edges = edges[1:]  # it answers with a bin's lower edge, which would clip that bin
    collector = HistogramCollector(options.calibration, True, BINS, 2 * INT8_LEVELS + 1, options.percentile, "same")
    collector.histogram_dict["x"] = (counts, edges, np.float32(-1), np.float32(1))
    with contextlib.redirect_stdout(io.StringIO()):
        return float(collector.compute_collection_result()["x"][1])
