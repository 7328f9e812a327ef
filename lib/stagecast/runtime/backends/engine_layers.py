"""What the engine inspector says of an engine's kernels."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

_TYPES = {"int8": "int8", "fp8": "fp8", "bfloat16": "bf16", "bf16": "bf16", "half": "fp16", "fp16": "fp16"}
_TYPES |= {"float": "fp32", "fp32": "fp32"}
# Kernels that may hold a layer's bias or scale, but not its product.
_NOT_PRODUCTS = ("kgen", "reformat", "noop", "constant")


class EngineLayer(NamedTuple):
    name: str  # with its tactic
    kind: str
    nodes: list[str]  # those of the ONNX graph that went into it
    input_precision: str | None


def read_layers(information: str) -> list[EngineLayer]:
    layers = json.loads(information)["Layers"]
    # An engine that was built without detailed profiling lists only its layers' names.
    return [_read({"Name": each} if isinstance(each, str) else each) for each in layers]


def _read(layer: dict[str, Any]) -> EngineLayer:
    first: dict[str, str] = next(iter(layer.get("Inputs", ())), {})
    datatype = first.get("Datatype", first.get("Format/Datatype", ""))
    words = re.findall(r"\w+", datatype.lower())
    return EngineLayer(
        f"{layer['Name']} {layer.get('TacticName', '')}",
        layer.get("LayerType", "").lower(),
        re.findall(r"\[ONNX Layer: (.*?)\]", layer.get("Metadata", "")),
        next((_TYPES[word] for word in words if word in _TYPES), None),
    )


def executed_precisions(layers: Sequence[EngineLayer], nodes: Collection[str]) -> dict[str, str]:
    """The type in which each node's product takes its input. A node that the inspector does not show is absent."""
    found: dict[str, str] = {}
    for layer in layers:
        if layer.input_precision and layer.kind not in _NOT_PRODUCTS:
            for node in layer.nodes:
                if node in nodes:
                    found.setdefault(node, layer.input_precision)
    return found
