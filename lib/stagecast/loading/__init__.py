"""What config names, as objects: the model, its weights and its frames."""
