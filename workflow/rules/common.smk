import re

from stagecast.model.config import AUTO, PRECISIONS, QUANTIZED
from stagecast.model.stages import NAME_PATTERN
from stagecast.runtime.paths import ModelPaths, VariantPaths
from stagecast.workflow.deployment import Deployment, is_overview_whole, plain_errors
from stagecast.workflow.paths import Work, graph_record
from stagecast.workflow.server_start import JobServer

server = JobServer()
with plain_errors():
    deployment = Deployment(config, is_cluster_job=workflow.remote_exec)

# Without a limit Snakemake ignores `gpu` when it runs jobs locally.
if workflow.is_main_process and "gpu" not in workflow.global_resources:
    workflow.register_resource("gpu", deployment.local_gpu_slots)

# Several stages and precisions are usually ready at once, and each takes a share of the cores.
step_threads = max(1, min((workflow.resource_settings.cores or 1) // 4, 8))

WORK = Work("{model}")
DRAFT = WORK.variant("{precision}", "{target}")  # a variant in work/, until it has a verdict
VARIANT = VariantPaths.of("{model}", "{precision}", "{target}")  # where it is then published


wildcard_constraints:
    model="|".join(map(re.escape, deployment.models)),
    precision="|".join(PRECISIONS),
    target="|".join({re.escape(model.target.name) for model in deployment.models.values()}),
    stage=NAME_PATTERN,


def graphs_of(model):
    if workflow.non_local_exec:  # the executor is not known while the Snakefile is read
        with plain_errors():
            deployment.require_named_gpus()
    checkpoints.plan.get(model=model)
    return deployment.graphs(model)


def wait_for_plan(model):
    """For an input function. Snakemake calls it again once the model is planned, and its jobs are known."""
    graphs_of(model)
