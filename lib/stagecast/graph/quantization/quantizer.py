"""An fp32 graph, calibrated once, from which any choice of its layers can be written as Q/DQ."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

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
from stagecast.graph.quantization.placement import Layer, exclusions, find_layers, fusion_inputs, tied_to
from stagecast.graph.quantization.smoothing import smoothed_weight, smoothing_factors
from stagecast.model.config import Quantization

QDQ_OPSET = 19  # the first with FP8, and with scales in half precision


class Activation(NamedTuple):
    """What a Q/DQ pair quantizes. A tensor has two, if SmoothQuant rescales it for only some of its readers."""

    tensor: str
    is_smoothed: bool = False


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
        graph = import_graph(with_opset(model, QDQ_OPSET))
        check_convertible(graph)
        name_every_node(graph)
        self._graph = graph
        self._options = options
        self._trained = trained
        self.layers = {layer.name: layer for layer in find_layers(graph)}
        self.excluded = exclusions(graph, patterns or {}, trained)
        if any(node.op in PAIR_OPS for node in graph.nodes):
            self.excluded = dict.fromkeys(self.layers, "the model brings its own Q/DQ")
        self.multiplications = dict.fromkeys(self.layers, 0.0)
        self._peaks: dict[Activation, float] = {}
        self._thresholds: dict[Activation, float] = {}
        self._factors: dict[str, np.ndarray] = {}
        if custom := sorted({node.op for node in graph.nodes if node.domain}):
            self.excluded = dict.fromkeys(self.layers, f"calibration cannot run {', '.join(custom)}")
        elif self.layers:
            # Which branch of a residual sum gets the pair depends on the layers chosen, so both are measured.
            names = [layer.source for layer in self.layers.values()]
            for node, _ in fusion_inputs(graph, self._chosen(self.candidates)):
                names += [tensor.name for tensor in node.inputs]
            self._observer = Observer(graph, dict.fromkeys(names), frames)
            self._measure_peaks()

    @property
    def candidates(self) -> list[str]:
        return [name for name in self.layers if name not in self.excluded]

    def input_range(self, name: str) -> float:
        """The magnitude at which a layer's input is clipped in INT8."""
        ranges = self._ranges(self._graph, self._chosen(self.candidates), "int8")
        return ranges[self._input_of(self.layers[name])]

    def quantized(self, precision: str, names: Collection[str]) -> onnx.ModelProto:
        """The graph with Q/DQ pairs for the named layers. The rest is still fp32; the precision pass comes next."""
        graph = self._graph.copy()
        form = FORMATS[precision]
        layers = [layer for layer in find_layers(graph) if layer.name in names]
        ranges = self._ranges(graph, layers, precision)
        slots = [(node, slot, Activation(node.inputs[slot].name)) for node, slot in fusion_inputs(graph, layers)]
        slots += [(layer.node, 0, self._input_of(layer)) for layer in layers]
        for layer in layers:
            is_smoothed = self._input_of(layer).is_smoothed
            weight = smoothed_weight(layer, self._factors[layer.source]) if is_smoothed else layer.weight
            layer.node.inputs[1] = _quantized_weight(graph, layer, weight, form)
        pairs: dict[Activation, gs.Tensor] = {}  # all readers of an activation share one
        for node, slot, activation in slots:
            if activation not in pairs:
                tensor = node.inputs[slot]
                if activation.is_smoothed:
                    tensor = add_node(graph, "Mul", f"{node.name}/smooth", [tensor, self._factors[activation.tensor]])
                parameters = [form.scale(ranges[activation]), np.zeros((), form.dtype)]
                narrow = add_node(graph, QUANTIZE, f"{node.name}/quantize", [tensor, *parameters])
                pairs[activation] = add_node(graph, DEQUANTIZE, f"{node.name}/dequantize", [narrow, *parameters])
            node.inputs[slot] = pairs[activation]
        return export_graph(graph)

    def _chosen(self, names: Collection[str]) -> list[Layer]:
        return [self.layers[name] for name in names]

    def _input_of(self, layer: Layer) -> Activation:
        return Activation(layer.source, is_smoothed=layer.is_linear and layer.source in self._factors)

    def _measure_peaks(self) -> None:
        linear = [layer for layer in self._chosen(self.candidates) if layer.is_linear]
        strength = self._options.smoothquant if self._trained is None else None
        by_channel = {layer.source: np.zeros((), np.float32) for layer in linear if strength is not None}
        sizes: Counter[str] = Counter()
        frames: Counter[str] = Counter()
        for name, magnitudes in self._observer.magnitudes():
            activation = Activation(name)
            self._peaks[activation] = max(self._peaks.get(activation, 0), float(magnitudes.max(initial=0)))
            sizes[name] += magnitudes.size
            frames[name] += 1
            if name in by_channel:
                rows = magnitudes.reshape(-1, magnitudes.shape[-1])
                by_channel[name] = np.maximum(by_channel[name], rows.max(axis=0, initial=0))
        for name, peaks in by_channel.items():
            assert strength is not None
            self._factors[name] = smoothing_factors(peaks, [each for each in linear if each.source == name], strength)
            self._peaks[Activation(name, is_smoothed=True)] = float((peaks * self._factors[name]).max())
        for name, layer in self.layers.items():
            self.multiplications[name] = layer.multiplications(sizes[layer.source] / frames[layer.source])

    def _clipped_peaks(self) -> dict[Activation, float]:
        """The ranges by config's method. They take a second pass over the frames, so they are found on demand."""
        if not self._thresholds:
            counts = dict.fromkeys(self._peaks, np.zeros((), np.int64))
            for name, magnitudes in self._observer.magnitudes():
                for key in counts.keys() & {Activation(name), Activation(name, is_smoothed=True)}:
                    values = magnitudes * self._factors[name] if key.is_smoothed else magnitudes
                    counts[key] = counts[key] + histogram(values, self._peaks[key])
            self._thresholds = {key: threshold(each, self._peaks[key], self._options) for key, each in counts.items()}
        return self._thresholds

    def _ranges(self, graph: gs.Graph, layers: Sequence[Layer], precision: str) -> dict[Activation, float]:
        if precision == "fp8":  # its steps grow with the value, so room for unseen frames costs it nothing
            ranges = {key: peak * HEADROOM for key, peak in self._peaks.items()}
        elif self._options.calibration == "max" or not layers:
            ranges = dict(self._peaks)
        else:
            ranges = dict(self._clipped_peaks())
        tensors = graph.tensors()
        for layer in layers:
            if self._trained and precision == "int8":
                ranges[self._input_of(layer)] = max(self._trained[module] for module in modules_of(layer.name))
            elif not self._input_of(layer).is_smoothed:
                tied = [Activation(each.name) for each in tied_to(tensors[layer.source])]
                group = [key for key in tied if key in ranges] + [self._input_of(layer)]
                ranges |= dict.fromkeys(group, max(ranges[key] for key in group))
        return ranges


def _quantized_weight(graph: gs.Graph, layer: Layer, weight: np.ndarray, form: Format) -> gs.Tensor:
    # A scale for each channel of a ConvTranspose can fail TensorRT's build.
    axis = None if layer.node.op == "ConvTranspose" else layer.output_axis
    other_axes = tuple(each for each in range(weight.ndim) if each != axis)
    scale = form.scale(np.abs(weight).max(axis=other_axes, keepdims=True))
    values = form.quantize(weight / scale)
    scale = scale.reshape(() if axis is None else -1)
    parameters = [values, scale, np.zeros(scale.shape, form.dtype)]
    attributes = {} if axis is None else {"axis": axis}
    return add_node(graph, DEQUANTIZE, f"{layer.name}/weight", parameters, **attributes)
