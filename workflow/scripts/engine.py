from stagecast.steps.engine import engine
from stagecast.steps.job import run

run(snakemake, engine)
