"""Starting the workflow from a command."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stagecast import snakefile
from stagecast.errors import StagecastError

if TYPE_CHECKING:
    from stagecast.runtime.records import Plan
    from stagecast.workflow.step import ConfiguredModel


def snakemake_command() -> list[str]:
    return [sys.executable, "-m", "snakemake", "--snakefile", snakefile()]


def current_plan(model: str, with_exports: bool = False) -> "tuple[Plan, ConfiguredModel]":
    """Only the work folder is brought up to date. What was deployed stays as it is."""
    from stagecast.model.project import read_model
    from stagecast.runtime.records import Plan
    from stagecast.workflow.deployment import Deployment
    from stagecast.workflow.paths import PROJECT, Work
    from stagecast.workflow.validation import check_against_plan

    config, deployment, work = read_model(PROJECT, model), Deployment({"select": [model]}), Work(model)
    if deployment.currency(model).causes("plan", {"model": model}):
        bring_up_to_date(model, work.plan)
    check_against_plan(model, config, plan := Plan.read(work.plan))
    exports = [{"model": model, "stage": stage} for stage in plan.graphs if with_exports]
    if any(deployment.currency(model).causes("export", wildcards) for wildcards in exports):
        bring_up_to_date(model, *map(work.exported, plan.graphs))
    return plan, deployment.models[model]


def bring_up_to_date(model: str, *files: Path) -> None:
    """Have the workflow make these files of a model, and show nothing of it unless it fails."""
    from stagecast.workflow.job_record import read_records

    earlier = {record.attempt for record in read_records(model).values()}
    result = run_quietly(model, files)
    if result.returncode:
        errors = [record.error for record in read_records(model).values() if record.attempt not in earlier]
        raise StagecastError(next(filter(None, errors), None) or result.stdout.strip())


def run_quietly(
    model: str, targets: Sequence[str | Path], project: Path = Path(), with_hooks: bool = False
) -> subprocess.CompletedProcess[str]:
    """The hooks start the job server and write the overview."""
    options = ["--cores", "all", "--quiet", "all", *([] if with_hooks else ["--no-hooks"])]
    command = [*snakemake_command(), *options, "--config", f"select=['{model}']", "--", *map(str, targets)]
    return subprocess.run(command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
