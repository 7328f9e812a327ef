from stagecast.workflow.job import run
from stagecast.workflow.steps.plan import plan

run(snakemake, plan)
