from stagecast.workflow.job import run
from stagecast.workflow.steps.benchmark import benchmark

run(snakemake, benchmark)
