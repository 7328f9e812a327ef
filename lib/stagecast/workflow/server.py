"""One process a run that imports torch and the exporter once. Each local job is a fork of it.

It never runs a user's code or a job itself, so jobs share nothing but what was imported.
"""

import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from stagecast.runtime.backends.cuda_driver import driver
from stagecast.runtime.backends.gpus import is_driver_started
from stagecast.workflow.request import WILL_TRACE, Request

# Jobs wait for the first group. The rest is imported while the model is planned.
FIRST = ("stagecast.workflow.supervisor", "torch", "stagecast.workflow.planner")
LATER = (
    "stagecast.graph.export.simplify",
    "stagecast.graph.export.exporter",
    "stagecast.verify.export_checks",
    "stagecast.verify.stage_checks",
    "stagecast.verify.pipeline_checks",
    "stagecast.graph.precision.convert",
    "stagecast.workflow.rebuilding",
    "stagecast.workflow.shipping",
)
# This imports pandas, so it waits until planning is over: planning must notice whether the model imports pandas.
PAGES = "stagecast.report.page"
# A private module, which an export imports on first use. No public call only imports it. Only speed depends on it.
TRACER = "torch._dynamo"
Preparation = Callable[[], object]  # done while no job is waiting, so that later jobs start sooner


def serve(listener: socket.socket) -> None:
    gc.disable()  # imports make no garbage, and a collection would touch every shared page
    for module in FIRST:
        importlib.import_module(module)
    from stagecast.workflow.supervisor import quiet_resource_tracker
    from stagecast.workflow.watcher import installed_packages

    quiet_resource_tracker()  # preparing the exporter makes a semaphore
    installed_packages()  # it is cached, so every job inherits the answer
    preparations: list[Preparation] = [partial(importlib.import_module, module) for module in LATER]
    # A fork cannot use CUDA once this process has started the driver. The server then ends, and jobs run without it.
    while not is_driver_started():
        timeout = 0 if preparations else None
        ready, _, _ = select.select([listener, sys.stdin], [], [], timeout)
        if sys.stdin in ready:  # the pipe was closed, so Snakemake has ended
            return
        if ready:
            preparations += _answer(listener)
        else:
            prepare = preparations.pop(0)
            with suppress(Exception):  # the job that needs it will fail in the same way, and report it
                prepare()


def _answer(listener: socket.socket) -> list[Preparation]:
    """Handle one message. Returns what it has made worth preparing."""
    connection, _ = listener.accept()
    with connection:
        message = json.loads(connection.makefile("rb").readline() or b"null")
        if message == WILL_TRACE:
            return [_prepare_exporter]
        if message is None:  # the caller was killed
            return []
        request = Request(*message["request"])
        _fork_job(listener, connection, request, message)
    is_past_planning = request.step == "verify_pipeline" and request.site["models"] == 1
    return [partial(importlib.import_module, PAGES)] if is_past_planning else []


def _prepare_exporter() -> None:
    """Over half of a small export is what torch and onnxscript set up on first use."""
    import torch

    from stagecast.graph.export.exporter import export_stage
    from stagecast.graph.export.registry import build_registry
    from stagecast.model.config import Onnx
    from stagecast.model.stages import GraphStage

    importlib.import_module(TRACER)
    build_registry(opset_version=Onnx().opset_version)
    # An export saves the GPU's random state. That starts the driver, after which this process could serve no job.
    if driver() is None:
        export_stage(GraphStage("rehearsal", torch.nn.ReLU(), ["x"], ["y"]), {"x": torch.ones(2)}, Onnx(rewrites=False))


def _fork_job(listener: socket.socket, connection: socket.socket, request: Request, message: dict[str, Any]) -> None:
    from stagecast.workflow.supervisor import supervise

    gc.freeze()  # so that the job's collections leave the shared pages alone
    _reap_finished_jobs()
    if os.fork() != 0:
        return
    try:
        listener.close()
        gc.enable()
        os.chdir(message["folder"])
        os.environ.clear()
        os.environ.update(message["environment"])
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        connection.sendall(b"1" if supervise(request, connection) else b"0")
    finally:
        os._exit(0)


def _reap_finished_jobs() -> None:
    with suppress(ChildProcessError):  # there is no child
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # an interrupt ends it without a traceback
    # NVML and pyarrow's allocator each leave an idle thread here. Neither is needed after a fork.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    with socket.socket(fileno=int(sys.argv[1])) as server_socket:
        try:
            serve(server_socket)
        finally:
            shutil.rmtree(Path(server_socket.getsockname()).parent, ignore_errors=True)
    os._exit(0)  # unloading torch takes longer than the end of a run
