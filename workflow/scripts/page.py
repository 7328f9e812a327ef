from stagecast.steps.job import run
from stagecast.steps.page import page

run(snakemake, page)
