"""Whether this is the whole tool, or the part of it that a vehicle has."""

from importlib.util import find_spec

HOW_TO_COMPLETE = "`pip install .` in stagecast's clone, with Python 3.11 to 3.14."


def missing_for_workflow() -> list[str]:
    return [name for name in ("torch", "snakemake") if not find_spec(name)]
