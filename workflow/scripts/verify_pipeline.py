from stagecast.workflow.job import run
from stagecast.workflow.steps.verify import verify_pipeline

run(snakemake, verify_pipeline)
