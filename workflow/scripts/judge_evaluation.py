from stagecast.workflow.launch import launch

launch(snakemake, "judge_evaluation")
