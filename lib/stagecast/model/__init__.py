"""What a user brings: the config, the model with its stages and weights, and the samples."""
