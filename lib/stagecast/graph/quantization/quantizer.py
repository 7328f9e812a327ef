"""An fp32 graph, calibrated once, from which any choice of its layers can be written as Q/DQ."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, export_graph, import_graph
from stagecast.graph.passes.names import modules_of, name_every_node
from stagecast.graph.precision.convert import check_convertible, with_opset
from stagecast.graph.precision.islands import HEADROOM
from stagecast.graph.precision.quantized_chains import DEQUANTIZE, PAIR_OPS, QUANTIZE
from stagecast.graph.quantization.calibration import Frames, Observer, histogram, threshold
from stagecast.graph.quantization.formats import FORMATS, Format
from stagecast.graph.quantization.placement import Layer, companions, exclusions, find_layers, tied_to
from stagecast.graph.quantization.smoothing import smoothed_weight, smoothing_factors
from stagecast.model.config import Quantization

QDQ_OPSET = 19  # the first with FP8, and with scales in half precision
Key = tuple[str, bool]  # a tensor, and whether it is smoothed


class Quantizer:
    """`patterns` exclude layers, by config key. `trained` holds the input range of each module that QAT trained."""

    def __init__(
        self,
        model: onnx.ModelProto,
        frames: Frames,
        options: Quantization,
        patterns: Mapping[str, Sequence[str]] | None = None,
        trained: Mapping[str, float] | None = None,
    ) -> None:
        self._graph = graph = import_graph(with_opset(model, QDQ_OPSET))
        check_convertible(graph)
        name_every_node(graph)
        self._options, self._trained = options, trained
        self.layers = {layer.name: layer for layer in find_layers(graph)}
        self.excluded = exclusions(graph, patterns or {}, trained)
        if any(node.op in PAIR_OPS for node in graph.nodes):
            self.excluded = dict.fromkeys(self.layers, "the model brings its own Q/DQ")
        self.multiplications = dict.fromkeys(self.layers, 0.0)
        self._peaks: dict[Key, float] = {}
        self._thresholds: dict[Key, float] = {}
        self._factors: dict[str, np.ndarray] = {}
        if custom := sorted({node.op for node in graph.nodes if node.domain}):
            self.excluded = dict.fromkeys(self.layers, f"calibration cannot run {', '.join(custom)}")
        elif self.layers:
            # Which branch of a residual sum gets the pair depends on the layers chosen, so both are measured.
            others = [each.name for node, _ in companions(graph, self._chosen(self.candidates)) for each in node.inputs]
            names = dict.fromkeys([*(layer.source for layer in self.layers.values()), *others])
            self._observer = Observer(graph, names, frames)
            self._measure_peaks()

    @property
    def candidates(self) -> list[str]:
        return [name for name in self.layers if name not in self.excluded]

    def input_range(self, name: str) -> float:
        """The magnitude at which a layer's input is clipped in INT8."""
        return self._ranges(self._graph, self._chosen(self.candidates), "int8")[self._key(self.layers[name])]

    def quantized(self, precision: str, names: Collection[str]) -> onnx.ModelProto:
        """Still in fp32 around the pairs; the precision pass comes next."""
        graph, form = self._graph.copy(), FORMATS[precision]
        layers = [layer for layer in find_layers(graph) if layer.name in names]
        ranges, pairs = self._ranges(graph, layers, precision), dict[Key, gs.Tensor]()
        slots = [(node, slot, (node.inputs[slot].name, False)) for node, slot in companions(graph, layers)]
        slots += [(layer.node, 0, self._key(layer)) for layer in layers]
        for layer in layers:
            is_smoothed = self._key(layer)[1]
            weight = smoothed_weight(layer, self._factors[layer.source]) if is_smoothed else layer.weight
            layer.node.inputs[1] = _quantized_weight(graph, layer, weight, form)
        for node, slot, key in slots:
            if key not in pairs:
                tensor = node.inputs[slot]
                if key[1]:
                    tensor = add_node(graph, "Mul", f"{node.name}/smooth", [tensor, self._factors[key[0]]])
                parameters = [form.scale(ranges[key]), np.zeros((), form.dtype)]
                narrow = add_node(graph, QUANTIZE, f"{node.name}/quantize", [tensor, *parameters])
                pairs[key] = add_node(graph, DEQUANTIZE, f"{node.name}/dequantize", [narrow, *parameters])
            node.inputs[slot] = pairs[key]
        return export_graph(graph)

    def _chosen(self, names: Collection[str]) -> list[Layer]:
        return [self.layers[name] for name in names]

    def _key(self, layer: Layer) -> Key:
        return layer.source, layer.is_linear and layer.source in self._factors

    def _measure_peaks(self) -> None:
        linear = [layer for layer in self._chosen(self.candidates) if layer.is_linear]
        strength = self._options.smoothquant if self._trained is None else None
        by_channel = {layer.source: np.zeros((), np.float32) for layer in linear if strength is not None}
        sizes, frames = Counter[str](), Counter[str]()
        for name, magnitudes in self._observer.magnitudes():
            self._peaks[name, False] = max(self._peaks.get((name, False), 0), float(magnitudes.max(initial=0)))
            sizes[name] += magnitudes.size
            frames[name] += 1
            if name in by_channel:
                rows = magnitudes.reshape(-1, magnitudes.shape[-1])
                by_channel[name] = np.maximum(by_channel[name], rows.max(axis=0, initial=0))
        for name, peaks in by_channel.items():
            assert strength is not None
            self._factors[name] = smoothing_factors(peaks, [each for each in linear if each.source == name], strength)
            self._peaks[name, True] = float((peaks * self._factors[name]).max())
        for name, layer in self.layers.items():
            self.multiplications[name] = layer.multiplications(sizes[layer.source] / frames[layer.source])

    def _clipped_peaks(self) -> dict[Key, float]:
        if not self._thresholds:
            counts = dict.fromkeys(self._peaks, np.zeros((), np.int64))
            for name, magnitudes in self._observer.magnitudes():
                for key in counts.keys() & {(name, False), (name, True)}:
                    values = magnitudes * self._factors[name] if key[1] else magnitudes
                    counts[key] = counts[key] + histogram(values, self._peaks[key])
            self._thresholds = {key: threshold(each, self._peaks[key], self._options) for key, each in counts.items()}
        return self._thresholds

    def _ranges(self, graph: gs.Graph, layers: Sequence[Layer], precision: str) -> dict[Key, float]:
        if precision == "fp8":  # its steps grow with the value, so room for unseen frames costs it nothing
            ranges = {key: peak * HEADROOM for key, peak in self._peaks.items()}
        else:
            ranges = dict(self._peaks if self._options.calibration == "max" or not layers else self._clipped_peaks())
        tensors = graph.tensors()
        for layer in layers:
            if self._trained and precision == "int8":
                ranges[self._key(layer)] = max(self._trained[module] for module in modules_of(layer.name))
            elif not self._key(layer)[1]:
                tied = [key for each in tied_to(tensors[layer.source]) if (key := (each.name, False)) in ranges]
                group = [*tied, self._key(layer)]
                ranges |= dict.fromkeys(group, max(ranges[key] for key in group))
        return ranges


def _quantized_weight(graph: gs.Graph, layer: Layer, weight: np.ndarray, form: Format) -> gs.Tensor:
    # A scale for each channel of a ConvTranspose can fail TensorRT's build.
    axis = None if layer.node.op == "ConvTranspose" else layer.output_axis
    peaks = np.abs(weight).max(axis=tuple(each for each in range(weight.ndim) if each != axis), keepdims=True)
    scale = form.scale(peaks)
    values, scale = form.quantize(weight / scale), scale.reshape(() if axis is None else -1)
    parameters = [values, scale, np.zeros(scale.shape, form.dtype)]
    return add_node(graph, DEQUANTIZE, f"{layer.name}/weight", parameters, **({} if axis is None else {"axis": axis}))
