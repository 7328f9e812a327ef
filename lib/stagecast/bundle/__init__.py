"""A variant as one folder that can leave the project, and its rebuilding where there is no model code."""
