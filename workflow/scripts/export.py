from stagecast.workflow.job import run
from stagecast.workflow.steps.export import export

run(snakemake, export)
