"""The subcommands of `stagecast` that do not go through Snakemake."""
