import os
import subprocess
import sys
from pathlib import Path


def test_every_kernel_compiles_for_the_card_with_the_least_shared_memory():
    """In a process of its own, since here Triton may be interpreting. The other cards take as long again, each."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.kernel_fit", "--capabilities", "86"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
