from stagecast.steps.job import run
from stagecast.steps.manifest import manifest

run(snakemake, manifest)
