"""The config files as JSON Schema, for editors. pydantic describes the long forms; the shorthands are added here."""

from typing import Any

from stagecast.model import extensions
from stagecast.model.config import ModelConfig, ProjectConfig

TEXT, NOTHING = {"type": "string"}, {"type": "null"}
TEXTS = {"anyOf": [TEXT, {"type": "array", "items": TEXT}]}


def json_schema(kind: str) -> dict[str, Any]:
    """`kind` is `model`, for config/models/NAME.yaml, or `project`, for config/config.yaml."""
    schema = {"model": ModelConfig, "project": ProjectConfig}[kind].model_json_schema()  # type: ignore[attr-defined]
    keys, sections = schema["properties"], schema["$defs"]
    if kind == "project":
        keys["select"] = TEXTS
    else:
        _add_shorthands(schema, sections)
    # YAML reads a key with nothing under it as null.
    for section in (schema, *sections.values()):
        if section.get("type") == "object" and not section.get("required"):
            section["type"] = ["object", "null"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _add_shorthands(schema: dict[str, Any], sections: dict[str, Any]) -> None:
    keys = schema["properties"]
    keys["checkpoint"], keys["checkpoints"] = {"anyOf": [TEXT, keys["checkpoint"]]}, TEXTS
    keys["task"] = {"anyOf": [{"enum": list(extensions.tasks())}, {"type": "object", "required": ["target"]}, TEXT]}
    schema["required"].remove("checkpoint")
    schema["oneOf"] = [{"required": [name]} for name in ("checkpoint", "checkpoints")]
    source = sections["Source"]["properties"]
    source["transform"] = {"anyOf": [TEXT, source["transform"]]}
    sections["Data"]["properties"] |= source
    checkpoint = sections["Checkpoint"]["properties"]
    by_pattern = {"type": "object", "additionalProperties": {"anyOf": [TEXT, NOTHING]}}
    checkpoint["rename"] = {"anyOf": [by_pattern, checkpoint["rename"]]}
    tolerance: dict[str, Any] = {"anyOf": [{"type": "number", "minimum": 0}, {"$ref": "#/$defs/Tolerance"}]}
    for _ in ("output", "precision"):
        tolerance = {"anyOf": [*tolerance["anyOf"][:2], {"type": "object", "additionalProperties": tolerance}]}
    sections["Verification"]["properties"]["tolerance"] = tolerance
