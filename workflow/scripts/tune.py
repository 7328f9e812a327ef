from stagecast.workflow.launch import launch

launch(snakemake, "tune")
