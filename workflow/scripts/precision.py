from stagecast.workflow.job import run
from stagecast.workflow.steps.precision import precision

run(snakemake, precision)
