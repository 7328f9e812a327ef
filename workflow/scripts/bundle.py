from stagecast.steps.bundle import bundle
from stagecast.steps.job import run

run(snakemake, bundle)
