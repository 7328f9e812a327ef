"""The typed schema of a project's config files, and their reader."""
