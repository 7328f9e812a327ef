"""`stagecast init`: a project with the demo in it."""

from pathlib import Path

from stagecast.atomic import copy_file, write_json, write_text
from stagecast.cli.json_schema import json_schema
from stagecast.errors import StagecastError
from stagecast.model.project import config_file
from stagecast.provenance import packaged_project

DEMO = "centerpoint_demo"
FILES = (config_file(DEMO), f"weights/{DEMO}.safetensors")
SCHEMA = "config/model.schema.json"


def init(folder: Path) -> str:
    if present := [name for name in (*FILES, SCHEMA) if (folder / name).exists()]:
        raise StagecastError(f"{folder / present[0]} exists, and init replaces nothing. Use an empty folder.")
    config, weights = FILES
    hint = f"# yaml-language-server: $schema=../{Path(SCHEMA).name}\n"
    write_text(folder / config, hint + (packaged_project() / config).read_text(encoding="utf-8"))
    copy_file(packaged_project() / weights, folder / weights)
    write_json(folder / SCHEMA, json_schema("model"))
    return f"wrote {config}, {weights} and {SCHEMA}\nnext: stagecast run --cores 2 engines"
