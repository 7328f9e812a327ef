"""One process a run that imports torch and the exporter once. Each local job is a fork of it.

It never runs a user's code or a job itself, so jobs share nothing but what was imported.
"""

import atexit
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from stagecast.runtime.backends.gpus import is_driver_started
from stagecast.workflow.request import SERVER_VARIABLE, Request

# Jobs wait for the first group. The rest is imported while the model is planned.
FIRST = ("stagecast.workflow.supervisor", "torch", "stagecast.workflow.planner")
FOR_EXPORT = (
    "torch._dynamo",
    "onnxscript.optimizer",
    "torch.onnx._internal.exporter._compat",
    "stagecast.graph.export.exporter",
)
LATER = (
    "stagecast.verify.export_checks",
    "stagecast.verify.stage_checks",
    "stagecast.verify.pipeline_checks",
    "stagecast.graph.precision.convert",
    "stagecast.report.page",
)
_LIGHT_STEPS = {"verdict", "gate", "page", "judge_evaluation", "evaluation_gate", "publish_graph"}


def start_server(steps: Collection[str]) -> None:
    """`steps` are those that the run is known to need. The server ends with this process."""
    if set(steps) <= _LIGHT_STEPS:
        return
    folder = tempfile.mkdtemp(prefix="stagecast-")  # only its owner can reach the socket
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address := str(Path(folder, "jobs")))
        except OSError:  # the path is too long for a socket, so each job imports for itself
            return
        listener.listen(socket.SOMAXCONN)
        later = [*FOR_EXPORT, *LATER] if {"plan", "export"} & set(steps) else LATER
        command = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), *later]
        # A fork cannot use CUDA once its parent has, and with this torch counts the cards without it.
        environment = os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "OPENBLAS_NUM_THREADS": "1"}
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=environment)
    atexit.register(server.kill)
    os.environ[SERVER_VARIABLE] = address


def serve(listener: socket.socket, later: list[str]) -> None:
    gc.disable()  # imports make no garbage, and a collection would touch every shared page
    for module in FIRST:
        importlib.import_module(module)
    from stagecast.workflow.watcher import installed_packages

    installed_packages()
    # Once it has stopped, each job runs in its own process.
    while not is_driver_started():
        ready, _, _ = select.select([listener, sys.stdin], [], [], 0 if later else None)
        if sys.stdin in ready:  # Snakemake has gone
            return
        if ready:
            _fork_job(listener)
        else:
            with suppress(ImportError):  # torch may move its own modules; the job then imports what it needs
                importlib.import_module(later.pop(0))


def _fork_job(listener: socket.socket) -> None:
    connection, _ = listener.accept()
    gc.freeze()
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    if os.fork():
        connection.close()
        return
    try:
        listener.close()
        gc.enable()
        connection.sendall(b"1" if _run(connection) else b"0")
    finally:
        os._exit(0)


def _run(connection: socket.socket) -> bool:
    from stagecast.workflow.supervisor import supervise

    message = json.loads(connection.makefile("rb").readline())
    os.chdir(message["folder"])
    os.environ.clear()
    os.environ.update(message["environment"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    return supervise(Request(*message["request"]), connection)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # an interrupt ends it without a traceback
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
