from stagecast.workflow.job import run
from stagecast.workflow.steps.verify import verify_stage

run(snakemake, verify_stage)
