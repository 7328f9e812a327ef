from stagecast.workflow.job import run
from stagecast.workflow.steps.manifest import manifest

run(snakemake, manifest)
