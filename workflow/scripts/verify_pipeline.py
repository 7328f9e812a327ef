from stagecast.steps.job import run
from stagecast.steps.verify import verify_pipeline

run(snakemake, verify_pipeline)
