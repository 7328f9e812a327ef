from stagecast.steps.evaluate import evaluate
from stagecast.steps.job import run

run(snakemake, evaluate)
