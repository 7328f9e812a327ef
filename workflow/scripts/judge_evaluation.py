from stagecast.steps.evaluate import judge_evaluation
from stagecast.steps.job import run

run(snakemake, judge_evaluation)
