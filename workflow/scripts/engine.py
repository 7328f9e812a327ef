from stagecast.workflow.job import run
from stagecast.workflow.steps.engine import engine

run(snakemake, engine)
