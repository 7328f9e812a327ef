"""The `stagecast` command as a vehicle has it."""

import sys

from tests.support import ROOT, Project

VEHICLE_PYTHON = ROOT / ".vehicle/bin/python"  # `make vehicle` installs it
NOT_THERE = ["torch", "snakemake", "onnxruntime", "pandas", "scipy", "PIL"]


class Vehicle(Project):
    """This environment, in a process that cannot import what only the workflow needs."""

    def command(self, *arguments):
        code = f"import sys; sys.modules.update(dict.fromkeys({NOT_THERE})); from stagecast.cli import main; main()"
        return [sys.executable, "-c", code, *map(str, arguments)]
