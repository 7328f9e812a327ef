from stagecast.workflow.job import run
from stagecast.workflow.steps.evaluate import evaluate

run(snakemake, evaluate)
