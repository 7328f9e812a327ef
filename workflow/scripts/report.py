from stagecast.workflow.job import run
from stagecast.workflow.steps.report import report

run(snakemake, report)
