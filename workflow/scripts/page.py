from stagecast.workflow.job import run
from stagecast.workflow.steps.page import page

run(snakemake, page)
