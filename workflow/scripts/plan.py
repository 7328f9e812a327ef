from stagecast.steps.job import run
from stagecast.steps.plan import plan

run(snakemake, plan)
