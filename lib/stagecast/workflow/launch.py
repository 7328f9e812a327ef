"""The whole of a workflow script: hand the job to the run's server, or else run it here.

It imports next to nothing, since importing takes longer than most jobs do.
"""

import json
import os
import socket
import sys
from typing import Any

from stagecast.workflow.request import LARGE_GRAPH_BYTES, SERVER_VARIABLE, Request


def launch(snakemake: Any, step: str) -> None:
    request = Request.of(snakemake, step)
    succeeded = None if _is_large(request) else ask_server(request)
    if succeeded is None:
        from stagecast.workflow.supervisor import supervise

        succeeded = supervise(request)
    if not succeeded:
        sys.exit(1)


def _is_large(request: Request) -> bool:
    """These jobs hold the most copies of the weights, and should not have all that the server imported on top."""
    if request.step == "verify_pipeline":
        from stagecast.workflow.paths import Work

        path = str(Work(request.wildcards["model"]).weights)
    elif request.step in ("precision", "engine"):
        path = request.inputs["onnx"][0]
    else:
        return False
    return os.stat(path).st_size > LARGE_GRAPH_BYTES  # noqa: PTH116


def ask_server(request: Request, threads: int | None = None) -> bool | None:
    """Whether the job succeeded. None if there is no server, or if it did not answer."""
    if SERVER_VARIABLE not in os.environ:
        return None
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    message = {"request": request, "environment": environment, "folder": os.getcwd()}  # noqa: PTH109
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.environ[SERVER_VARIABLE])
            connection.sendall(json.dumps(message).encode() + b"\n")
            answer = connection.recv(1)
    except OSError:
        return None
    return answer == b"1" if answer else None
