from stagecast.workflow.launch import launch

launch(snakemake, "write_bundle")
