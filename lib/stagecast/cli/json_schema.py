"""The config files as JSON Schema, for editors. pydantic describes the long forms; the shorthands are added here."""

from typing import Any

from stagecast.model import extensions
from stagecast.model.config import ModelConfig, ProjectConfig

TEXT = {"type": "string"}
NOTHING = {"type": "null"}
TEXTS = {"anyOf": [TEXT, {"type": "array", "items": TEXT}]}


def json_schema(kind: str) -> dict[str, Any]:
    """`kind` is `model`, for config/models/NAME.yaml, or `project`, for config/config.yaml."""
    if kind == "project":
        schema = ProjectConfig.model_json_schema()
        schema["properties"]["select"] = TEXTS
    else:
        schema = ModelConfig.model_json_schema()
        _add_shorthands(schema)
    # YAML reads a key with nothing under it as null.
    for section in (schema, *schema["$defs"].values()):
        if section.get("type") == "object" and not section.get("required"):
            section["type"] = ["object", "null"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _add_shorthands(schema: dict[str, Any]) -> None:
    keys = schema["properties"]
    sections = {name: section.get("properties") for name, section in schema["$defs"].items()}

    keys["checkpoint"] = {"anyOf": [TEXT, keys["checkpoint"]]}
    keys["checkpoints"] = TEXTS
    schema["required"].remove("checkpoint")
    schema["oneOf"] = [{"required": ["checkpoint"]}, {"required": ["checkpoints"]}]
    by_pattern = _mapping_of({"anyOf": [TEXT, NOTHING]})
    sections["Checkpoint"]["rename"] = {"anyOf": [by_pattern, sections["Checkpoint"]["rename"]]}

    keys["task"] = {"anyOf": [{"enum": list(extensions.tasks())}, {"type": "object", "required": ["target"]}, TEXT]}

    sections["Source"]["transform"] = {"anyOf": [TEXT, sections["Source"]["transform"]]}
    sections["Data"].update(sections["Source"])

    single = [{"type": "number", "minimum": 0}, {"$ref": "#/$defs/Tolerance"}]
    by_output = {"anyOf": [*single, _mapping_of({"anyOf": single})]}
    by_precision = {"anyOf": [*single, _mapping_of(by_output)]}
    sections["Verification"]["tolerance"] = by_precision


def _mapping_of(values: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": values}
