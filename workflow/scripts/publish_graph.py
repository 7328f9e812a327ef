from stagecast.workflow.launch import launch

launch(snakemake, "publish_graph")
