"""The verdict on a variant, and the forms in which it is shown."""
