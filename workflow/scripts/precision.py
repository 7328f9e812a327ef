from stagecast.steps.job import run
from stagecast.steps.precision import precision

run(snakemake, precision)
