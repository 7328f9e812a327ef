from stagecast.workflow.launch import launch

launch(snakemake, "benchmark_variant")
