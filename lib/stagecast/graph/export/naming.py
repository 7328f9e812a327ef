"""Names in an exported graph that users know from their model."""

import ast
import re
from collections import Counter

import onnx

from stagecast.model.stages import GraphStage


def name_output_axes(stage: GraphStage, model: onnx.ModelProto) -> None:
    for value in model.graph.output:
        for axis, name in stage.onnx_dynamic_axes.get(value.name, {}).items():
            for dim in value.type.tensor_type.shape.dim[axis : axis + 1]:
                if not dim.HasField("dim_value"):
                    dim.dim_param = name


def name_nodes_after_modules(model: onnx.ModelProto) -> None:
    """Name each node `<module path>/<operator>`, which is what reports and `keep_fp32` show."""
    counts: Counter[str] = Counter()
    for node in model.graph.node:
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        if "pkg.torch.onnx.name_scopes" in metadata:
            scope = ["", *ast.literal_eval(metadata["pkg.torch.onnx.name_scopes"])][-2]
        else:  # the tracing exporter writes the scopes into the name
            parts = node.name.split("/")[1:-1]  # it repeats a container's name: /blocks/blocks.0/conv
            scope = ".".join(a for a, b in zip(parts, [*parts[1:], ""], strict=False) if not b.startswith(f"{a}."))
        # The exporter names a layer after the BatchNorm that it folded in; the weight knows better.
        if node.op_type.startswith(("Conv", "Gemm")) and node.input[1].endswith(".weight"):
            scope = node.input[1].removesuffix(".weight")
        module = re.sub(r"^stage_module(\.whole_model)?\.?", "", scope) if scope.startswith("stage_module") else ""
        name = f"{module}/{node.op_type}" if module else node.op_type
        counts[name] += 1
        node.name = name if counts[name] == 1 else f"{name}_{counts[name]}"
