from stagecast.workflow.job import run
from stagecast.workflow.steps.evaluate import judge_evaluation

run(snakemake, judge_evaluation)
