from stagecast.workflow.job import run
from stagecast.workflow.steps.bundle import bundle

run(snakemake, bundle)
