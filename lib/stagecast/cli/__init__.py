"""The `stagecast` command."""

from stagecast.cli.arguments import main

__all__ = ["main"]
