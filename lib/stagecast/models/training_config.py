"""The training config that MMEngine stores in a checkpoint. It shows settings that no weight's shape does.

It is Python source, which is only parsed here, and never run.
"""

import ast
from collections.abc import Mapping
from typing import Any

from stagecast.errors import CheckpointError

# The only values that CenterPoint here computes. With any other, the weights may load and then give wrong boxes.
_PILLAR_ENCODER = {
    "legacy": False,
    "with_distance": False,
    "with_cluster_center": True,
    "with_voxel_center": True,
    "mode": "max",
}
_BOX_CODER = {"y_axis_reference": False}
# mmdetection3d's and AWML's encoders, which are `legacy` unless their config says otherwise.
_LEGACY_BY_DEFAULT = ("PillarFeatureNet", "BackwardPillarFeatureNet")


def check_centerpoint(meta: Mapping[str, Any]) -> None:
    """Raise `CheckpointError` for a setting that is not supported. A checkpoint with no readable config passes."""
    model = _model_config(meta)
    encoder = _section(model, "pts_voxel_encoder")
    if encoder.get("type") in _LEGACY_BY_DEFAULT:
        encoder.setdefault("legacy", True)
    coder = _section(_section(model, "pts_bbox_head"), "bbox_coder")
    found = _unsupported("pts_voxel_encoder", encoder, _PILLAR_ENCODER) + _unsupported("bbox_coder", coder, _BOX_CODER)
    if found:
        raise CheckpointError(
            f"the checkpoint was trained with {' and '.join(found)}. CenterPoint here does not compute that, and would "
            "give wrong boxes. Use weights that were trained without it, or deploy the source's own model."
        )


def _unsupported(name: str, section: Mapping[str, Any], supported: Mapping[str, Any]) -> list[str]:
    return [f"{name}.{key}={section[key]!r}" for key, value in supported.items() if section.get(key, value) != value]


def _section(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    section = config.get(name)
    return section if isinstance(section, dict) else {}


def _model_config(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The value of `model = dict(...)`, or nothing."""
    source = meta.get("cfg") or meta.get("config")  # the second is MMCV's name, from before MMEngine
    if not isinstance(source, str):
        return {}
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return {}
    variables = {}
    for statement in statements:
        if isinstance(statement, ast.Assign):
            variables[ast.unparse(statement.targets[0])] = _value(statement.value)
    return _section(variables, "model")


def _value(node: ast.expr) -> Any:
    """A literal, or nested `dict(...)` calls. Any other expression is given as its text."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
        return {keyword.arg: _value(keyword.value) for keyword in node.keywords}
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ast.unparse(node)
