from stagecast.steps.job import run
from stagecast.steps.verify import verify_stage

run(snakemake, verify_stage)
