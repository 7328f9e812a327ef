"""The work of each Snakemake rule. A step imports torch or onnx only once the store has failed it."""
