import os
import subprocess
import sys
from pathlib import Path

import pytest


# For 8.7 and 8.9 Triton writes the same PTX as for 8.6, and neither has less shared memory.
@pytest.mark.parametrize("capability", ["86", "120"])
def test_every_kernel_compiles_for_other_cards_and_fits_them(capability):
    """In a process of its own, since here Triton may be interpreting."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.kernel_fit", "--capabilities", capability]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
