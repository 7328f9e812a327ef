from stagecast.steps.job import run
from stagecast.steps.report import report

run(snakemake, report)
