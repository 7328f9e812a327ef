from stagecast.steps.job import run
from stagecast.steps.report import gate

run(snakemake, gate)
