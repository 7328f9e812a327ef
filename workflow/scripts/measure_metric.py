from stagecast.workflow.launch import launch

launch(snakemake, "measure_metric")
