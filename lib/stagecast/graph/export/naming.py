"""Names in an exported graph that users know from their model."""

import ast
import re
from collections import Counter
from itertools import pairwise

import onnx

from stagecast.model.stages import GraphStage


def name_output_axes(stage: GraphStage, model: onnx.ModelProto) -> None:
    for value in model.graph.output:
        names = stage.onnx_dynamic_axes.get(value.name, {})
        for axis, name in names.items():
            # A slice, since the exporter may not know an output's rank.
            for dim in value.type.tensor_type.shape.dim[axis : axis + 1]:
                if not dim.HasField("dim_value"):
                    dim.dim_param = name


def name_nodes_after_modules(model: onnx.ModelProto) -> None:
    """Name each node `<module path>/<operator>`, which is what reports and `keep_fp32` show."""
    counts: Counter[str] = Counter()
    for node in model.graph.node:
        scope = _scope_of(node)
        # The export's own wrappers come first in each path.
        module = re.sub(r"^stage_module(\.whole_model)?\.?", "", scope) if scope.startswith("stage_module") else ""
        name = f"{module}/{node.op_type}" if module else node.op_type
        counts[name] += 1
        node.name = name if counts[name] == 1 else f"{name}_{counts[name]}"


def _scope_of(node: onnx.NodeProto) -> str:
    """The dotted path of the module that made the node."""
    # The exporter names a layer after the BatchNorm that it folded in, but the weight keeps the layer's name.
    if node.op_type.startswith(("Conv", "Gemm")) and node.input[1].endswith(".weight"):
        return node.input[1].removesuffix(".weight")
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    if "pkg.torch.onnx.name_scopes" in metadata:
        *modules, _operator = ast.literal_eval(metadata["pkg.torch.onnx.name_scopes"])
        return modules[-1] if modules else ""
    # The tracing exporter writes the scopes into the name, and repeats a container's: /blocks/blocks.0/conv/Conv.
    parts = node.name.split("/")[1:-1]
    kept = [part for part, following in pairwise([*parts, ""]) if not following.startswith(f"{part}.")]
    return ".".join(kept)
