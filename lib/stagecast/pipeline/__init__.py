"""Running a model's stages on a backend."""
