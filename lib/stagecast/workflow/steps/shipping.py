"""From a stage's fp32 export to a graph that could ship, for every step that needs one."""

from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import safetensors.numpy

from stagecast.errors import ConfigError, DataError
from stagecast.graph.files import save_model
from stagecast.graph.passes.channels_last import channels_last
from stagecast.graph.passes.graph import export_graph, import_graph
from stagecast.model.config import QUANTIZED, Quantization, float_precision
from stagecast.model.project import config_file
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.paths import ModelPaths, frame_files, graph_record
from stagecast.runtime.records import Choice, GraphRecord, PlacedLayer, Plan

if TYPE_CHECKING:
    from stagecast.graph.quantization.quantizer import Quantizer


class GraphShipper:
    """`settings` are those of the precision step."""

    def __init__(self, model: str, plan: Plan, stage: str, settings: Mapping[str, Any]) -> None:
        self._paths, self._plan, self.stage, self._settings = ModelPaths(model), plan, stage, settings
        self._planned, self._source = plan.graphs[stage], self._paths.exported(stage)

    @cached_property
    def exported(self) -> GraphRecord:
        return GraphRecord.read(graph_record(self._source))

    def frames(self, *parts: str) -> Iterable[dict[str, np.ndarray]]:
        files = [path for part in parts for path in frame_files(self._paths.recorded(part, self.stage))]
        return map(safetensors.numpy.load_file, files)

    @cached_property
    def quantizer(self) -> "Quantizer":
        from stagecast.graph.quantization.quantizer import Quantizer

        if self._plan.reuses_frames:
            raise DataError(
                "int8, fp8 and auto must be verified on other frames than those that calibrate them. Give at least "
                "two frames, and different sources if you set data.calibrate and data.verify."
            )
        options = Quantization(**self._settings["quantization"])
        patterns = {key: self._settings[key] for key in ("keep_fp32", "unquantized")}
        frames = partial(self.frames, "calibrate", "quantize")
        try:
            return Quantizer(onnx.load(self._source), frames, options, patterns, self._planned.trained_ranges)
        except ConfigError as error:
            raise ConfigError(f"{config_file(self._paths.model)}: stages.{self.stage}.{error}") from None

    def forced(self, precision: str) -> Choice:
        """Every layer that can have this precision."""
        layers = self.quantizer.candidates if precision in QUANTIZED else []
        return Choice(precision=precision, layers=layers, left_out={}, notes=[])

    def placement(self, choice: Choice) -> list[PlacedLayer]:
        if "quantization" not in self._settings:
            return []
        reasons = choice.left_out | self.quantizer.excluded
        return [
            PlacedLayer(
                name=name,
                operator=layer.node.op,
                precision=choice.precision if name in choice.layers else float_precision(choice.precision),
                reason="" if name in choice.layers else reasons.get(name, "not chosen"),
                multiplications=self.quantizer.multiplications[name],
            )
            for name, layer in self.quantizer.layers.items()
        ]

    def write(self, choice: Choice, path: Path) -> GraphRecord:
        planned = self._planned
        model = self.quantizer.quantized(choice.precision, choice.layers) if choice.layers else onnx.load(self._source)
        islands, notes = dict[str, list[str]](), list(choice.notes)
        if choice.precision != "fp32":
            from stagecast.graph.precision.convert import convert_precision  # loads ONNX Runtime

            kept = (self._settings["keep_fp32"], planned.half_borders, planned.half_operators)
            converted = convert_precision(model, float_precision(choice.precision), self.frames("calibrate"), *kept)
            model, islands, notes = converted.model, converted.islands, [*notes, *converted.notes]
        if planned.channels_last:
            graph = import_graph(model)
            channels_last(graph, planned.channels_last)
            model = export_graph(graph)
        onnx.helper.set_model_props(model, {"stagecast.weights": planned.weights})
        record = GraphRecord(
            precision=choice.precision if choice.layers else float_precision(choice.precision),
            signature=Signature.of(model, planned.channels_last),
            rewrites=self.exported.rewrites,
            islands=islands,
            layers=self.placement(choice),
            notes=notes,
        )
        record.write(graph_record(path))
        save_model(model, path)
        return record
