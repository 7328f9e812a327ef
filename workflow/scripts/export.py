from stagecast.steps.export import export
from stagecast.steps.job import run

run(snakemake, export)
