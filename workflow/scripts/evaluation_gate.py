from stagecast.workflow.launch import launch

launch(snakemake, "evaluation_gate")
