"""`stagecast init`: a project with the demo in it."""

from pathlib import Path

from stagecast.artifacts.atomic import copy_file
from stagecast.artifacts.provenance import packaged_project
from stagecast.config.files import config_file
from stagecast.errors import StagecastError

DEMO = "centerpoint_demo"
FILES = (config_file(DEMO), f"weights/{DEMO}.safetensors")


def init(folder: Path) -> str:
    if present := [name for name in FILES if (folder / name).exists()]:
        raise StagecastError(f"{folder / present[0]} exists, and init replaces nothing. Use an empty folder.")
    for name in FILES:
        copy_file(packaged_project() / name, folder / name)
    return f"wrote {' and '.join(FILES)}\nnext: stagecast run --cores 2 engines"
