"""Starting the run's job server. It imports next to nothing, so that the server starts before Snakemake has."""

import atexit
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from stagecast.workflow.request import SERVER_VARIABLE, WILL_TRACE

# `stagecast run` starts the server and then execs Snakemake. This variable hands over the server's pid and address.
_STARTED_VARIABLE = "STAGECAST_STARTED_SERVER"
# These import no torch, so a run with nothing else to do needs no server.
_LIGHT_STEPS = {"verdict", "gate", "page", "judge_evaluation", "evaluation_gate", "publish_graph"}


def start_server_ahead() -> None:
    """For a process that is about to become Snakemake."""
    if started := _start():
        os.environ[_STARTED_VARIABLE] = json.dumps(started)


class JobServer:
    """Snakemake's side of it. The server ends with this process."""

    def __init__(self) -> None:
        self._started: tuple[int, str] | None = json.loads(os.environ.pop(_STARTED_VARIABLE, "null"))
        atexit.register(self.stop)

    def serve(self, steps: Collection[str], will_trace: bool) -> None:
        """`steps` are those that the run is known to need."""
        if set(steps) <= _LIGHT_STEPS:
            self.stop()
            return
        self._started = self._started or _start()
        if not self._started:
            return
        _, address = self._started
        os.environ[SERVER_VARIABLE] = address
        if will_trace:
            with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.connect(address)
                connection.sendall(json.dumps(WILL_TRACE).encode() + b"\n")

    def stop(self) -> None:
        if self._started:
            process, address = self._started
            self._started = None
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
            shutil.rmtree(Path(address).parent, ignore_errors=True)


def _start() -> tuple[int, str] | None:
    """Returns the server's pid and address, or None if there can be no server."""
    folder = tempfile.mkdtemp(prefix="stagecast-")  # only its owner can reach the socket
    address = str(Path(folder, "jobs"))
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError:  # the path is too long for a socket, so each job imports for itself
            Path(folder).rmdir()
            return None
        listener.listen(socket.SOMAXCONN)
        environment = os.environ | {
            # A fork cannot use CUDA once its parent has, and with this torch counts the cards without it.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            # Nor can it use threads that its parent started.
            "OPENBLAS_NUM_THREADS": "1",
            # Threads that spin while they wait would take the cores of the jobs beside them.
            "OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "passive"),
        }
        # This pipe closes when Snakemake ends, even by a kill, and the server then ends too.
        their_end, own_end = os.pipe()
        command = [sys.executable, "-P", "-m", "stagecast.workflow.server", str(listener.fileno())]
        server = subprocess.Popen(command, stdin=their_end, pass_fds=[listener.fileno()], env=environment)
    server.returncode = 0  # nobody waits for it, and Popen would warn that it is still running
    os.close(their_end)
    os.set_inheritable(own_end, True)  # it must stay open through the exec of Snakemake
    return server.pid, address
