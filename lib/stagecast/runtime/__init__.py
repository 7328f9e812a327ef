"""Running what was deployed: the backends, the pipeline, `load` and bundles."""
