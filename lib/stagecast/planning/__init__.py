"""What the Snakefile knows before any job runs. Nothing here imports torch."""
