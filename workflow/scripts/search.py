from stagecast.steps.job import run
from stagecast.steps.search import search

run(snakemake, search)
