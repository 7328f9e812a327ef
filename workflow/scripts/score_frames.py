from stagecast.workflow.launch import launch

launch(snakemake, "score_frames")
