import re
import sys

from stagecast.runtime.paths import ModelPaths, VariantPaths, graph_record
from stagecast.model.config import AUTO, PRECISIONS
from stagecast.workflow.deployment import Deployment, plain_errors
from stagecast.model.stages import NAME_PATTERN

with plain_errors():
    deployment = Deployment(config, is_cluster_job=workflow.remote_exec)

if workflow.is_main_process:
    deployment.discard_stale()
    # Without a limit Snakemake ignores `gpu` when it runs jobs locally.
    if "gpu" not in workflow.global_resources:
        workflow.register_resource("gpu", deployment.local_gpu_slots)

# Several stages and precisions are usually ready at once, and each takes a share of the cores.
step_threads = max(1, min((workflow.resource_settings.cores or 1) // 4, 8))

MODEL = ModelPaths("{model}")
VARIANT = VariantPaths.of("{model}", "{precision}", "{target}")


wildcard_constraints:
    model="|".join(map(re.escape, deployment.steps)),
    precision="|".join(PRECISIONS),
    target="|".join({re.escape(steps.target.name) for steps in deployment.steps.values()}),
    stage=NAME_PATTERN,


def graphs_of(model):
    if workflow.non_local_exec:  # the executor is not known while the Snakefile is read
        with plain_errors():
            deployment.require_named_gpus()
    checkpoints.plan.get(model=model)
    return deployment.graphs(model)


def for_each_graph(*patterns):
    def paths(wildcards):
        return expand(list(map(str, patterns)), stage=graphs_of(wildcards.model), **wildcards)

    return paths
