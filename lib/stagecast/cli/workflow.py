"""Starting the workflow from a command."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stagecast import snakefile
from stagecast.errors import StagecastError

if TYPE_CHECKING:
    from stagecast.runtime.records import Plan
    from stagecast.workflow.step import ConfiguredModel


def snakemake_command(module: str = "snakemake") -> list[str]:
    return [sys.executable, "-m", module, "--snakefile", snakefile()]


def run_command() -> list[str]:
    return [sys.executable, "-m", "stagecast", "run"]


def selecting(models: Sequence[str]) -> str:
    """The value of `--config` that selects these models."""
    return f"select={json.dumps(list(models))}"


def current_plan(model: str, with_exports: bool = False) -> "tuple[Plan, ConfiguredModel]":
    """The model's plan, made anew if it is stale. Only the work folder changes, so what was deployed stays as it is."""
    from stagecast.model.project import read_model
    from stagecast.runtime.records import Plan
    from stagecast.workflow.deployment import Deployment
    from stagecast.workflow.paths import PROJECT, Work
    from stagecast.workflow.validation import check_against_plan

    config = read_model(PROJECT, model)
    deployment = Deployment({"select": [model]})
    work = Work(model)
    if deployment.currency(model).causes("plan", {"model": model}):
        bring_up_to_date(model, work.plan)
    plan = Plan.read(work.plan)
    check_against_plan(model, config, plan)
    exports = [{"model": model, "stage": stage} for stage in plan.graphs]
    if with_exports and any(deployment.currency(model).causes("export", wildcards) for wildcards in exports):
        bring_up_to_date(model, *map(work.exported, plan.graphs))
    return plan, deployment.models[model]


def bring_up_to_date(model: str, *files: Path) -> None:
    """Have the workflow make these files of a model, and show nothing of it unless it fails."""
    from stagecast.workflow.job_record import read_records

    earlier = {record.attempt for record in read_records(model).values()}
    result = run_quietly([model], files)
    if result.returncode:
        for record in read_records(model).values():
            if record.error and record.attempt not in earlier:
                raise StagecastError(record.error)
        raise StagecastError(result.stdout.strip())


def run_quietly(models: Sequence[str], files: Sequence[Path]) -> subprocess.CompletedProcess[str]:
    """Make these files and capture the output. No hook starts the job server or writes the overview."""
    options = ["--cores", "all", "--quiet", "all", "--no-hooks", "--config", selecting(models)]
    command = [*snakemake_command(), *options, "--", *map(str, files)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run_with_progress(model: str, project: Path) -> str | None:
    """Deploy a model, and show only the progress. If that fails, returns what the run would have ended with."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as closing:
        options = ["--logger-stagecast-closing-file", closing.name, "--config", selecting([model])]
        # A notebook shows what this process prints, and nothing of its children.
        stdout, stderr = (None, None) if sys.stderr.isatty() else (subprocess.PIPE, subprocess.STDOUT)
        command = [*run_command(), *options]
        with subprocess.Popen(command, cwd=project, text=True, stdout=stdout, stderr=stderr) as process:
            try:
                for line in process.stdout or ():
                    print(line, end="", flush=True)
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
                process.communicate()  # Snakemake gives up its lock as it ends
                raise
        if not process.returncode:
            return None
        return closing.read().strip() or f"the workflow ended with status {process.returncode}."
