"""What Snakemake schedules: the steps, their store, and what is current. The Snakefile imports no torch."""
