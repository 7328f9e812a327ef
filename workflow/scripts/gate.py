from stagecast.workflow.job import run
from stagecast.workflow.steps.report import gate

run(snakemake, gate)
