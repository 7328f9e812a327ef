"""The whole of a workflow script: hand the job to the run's server, or else run it here.

It imports next to nothing, since importing takes longer than most jobs do.
"""

import json
import os
import socket
import sys
from typing import Any

from stagecast.workflow.request import SERVER_VARIABLE, Request, is_large


def launch(snakemake: Any, step: str) -> None:
    request = Request.of(snakemake, step)
    succeeded = None if _needs_most_memory(request) else ask_server(request)
    if succeeded is None:
        from stagecast.workflow.supervisor import supervise

        succeeded = supervise(request)
    if not succeeded:
        sys.exit(1)


def _needs_most_memory(request: Request) -> bool:
    """These steps hold the most copies of the weights. A fork of the server would add all that it has imported."""
    if request.step == "verify_pipeline":
        from stagecast.workflow.paths import Work

        return is_large(str(Work(request.wildcards["model"]).weights))
    if request.step in ("precision", "engine"):
        return is_large(request.inputs["onnx"][0])
    return False


def ask_server(request: Request, threads: int | None = None) -> bool | None:
    """Whether the job succeeded. None if there is no server, or if it did not answer."""
    if SERVER_VARIABLE not in os.environ:
        return None
    environment = dict(os.environ)
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)
    message = {"request": request, "environment": environment, "folder": os.getcwd()}  # noqa: PTH109
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.environ[SERVER_VARIABLE])
            connection.sendall(json.dumps(message).encode() + b"\n")
            answer = connection.recv(1)
    except OSError:
        return None
    return answer == b"1" if answer else None
