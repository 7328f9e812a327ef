from stagecast.steps.benchmark import benchmark
from stagecast.steps.job import run

run(snakemake, benchmark)
