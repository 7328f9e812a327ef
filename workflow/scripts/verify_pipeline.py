from stagecast.workflow.launch import launch

launch(snakemake, "verify_pipeline")
