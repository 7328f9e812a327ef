"""Starting the workflow from a command."""

import subprocess
import sys
from pathlib import Path

from stagecast import snakefile
from stagecast.errors import StagecastError


def snakemake_command() -> list[str]:
    return [sys.executable, "-m", "snakemake", "--snakefile", snakefile()]


def bring_up_to_date(model: str, *files: Path) -> None:
    """Have the workflow make these files of a model, and show nothing of it unless it fails."""
    arguments = [
        "--cores",
        "all",
        "--quiet",
        "all",
        "--no-hooks",
        "--config",
        f"select=['{model}']",
        "--",
        *map(str, files),
    ]
    result = subprocess.run([*snakemake_command(), *arguments], capture_output=True, text=True)
    if result.returncode:
        said = (result.stdout + result.stderr).strip()
        own = said.partition("\nerror: ")[2] or said.removeprefix("error: ")
        raise StagecastError(own.partition("\nRuleException")[0].strip())
