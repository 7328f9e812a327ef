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

# Its process and its address, from a command to the Snakemake that it becomes.
_STARTED_VARIABLE = "STAGECAST_STARTED_SERVER"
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
        os.environ[SERVER_VARIABLE] = address = self._started[1]
        if will_trace:
            with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.connect(address)
                connection.sendall(json.dumps(WILL_TRACE).encode() + b"\n")

    def stop(self) -> None:
        if self._started:
            (process, address), self._started = self._started, None
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
            shutil.rmtree(Path(address).parent, ignore_errors=True)


def _start() -> tuple[int, str] | None:
    folder = tempfile.mkdtemp(prefix="stagecast-")  # only its owner can reach the socket
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address := str(Path(folder, "jobs")))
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
        # The server sees by the end of this pipe that Snakemake has gone, however that happened.
        their_end, own_end = os.pipe()
        command = [sys.executable, "-P", "-m", "stagecast.workflow.server", str(listener.fileno())]
        server = subprocess.Popen(command, stdin=their_end, pass_fds=[listener.fileno()], env=environment)
    server.returncode = 0  # nobody waits for it
    os.close(their_end)
    os.set_inheritable(own_end, True)
    return server.pid, address
