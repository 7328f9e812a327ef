"""`stagecast bundle`, `evaluate` and `benchmark`: the workflow's targets of those names."""

import subprocess
import sys

from stagecast.cli.workflow import run_command, run_quietly, selecting
from stagecast.errors import StagecastError
from stagecast.runtime.paths import ModelPaths
from stagecast.workflow.deployment import Deployment


def make(target: str, select: str | None, options: list[str], bundle_partial: bool = False) -> int:
    """Returns the workflow's exit status. `options` are Snakemake's."""
    config = {"select": select.split(",")} if select else {}
    deployment = Deployment(dict(config))
    settings = [selecting(list(deployment.models))]
    if bundle_partial:
        settings.append("bundle_partial=true")
    status = subprocess.call([*run_command(), target, *options, "--config", *settings])
    if target != "bundle":
        _refresh_pages(deployment)
    elif status == 0:
        for _, variant in deployment.variants():
            print(f"bundle: {variant.bundle}", file=sys.stderr)
    return status


def _refresh_pages(deployment: Deployment) -> None:
    """A run writes its pages without waiting for its own timings and evaluation, so a second run adds them."""
    models = [name for name in deployment.models if _lacks_only_its_page(deployment, name)]
    if models:
        result = run_quietly(models, [ModelPaths(name).page for name in models])
        if result.returncode:
            raise StagecastError(result.stdout.strip())


def _lacks_only_its_page(deployment: Deployment, name: str) -> bool:
    model = deployment.models[name]
    currency = deployment.currency(name)
    if any(currency.causes("verdict", model.wildcards(each)) for each in model.config.precisions):
        return False
    return bool(currency.causes("page", {"model": name}))
