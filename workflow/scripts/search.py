from stagecast.workflow.job import run
from stagecast.workflow.steps.search import search

run(snakemake, search)
