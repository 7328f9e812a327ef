"""A job in a process of its own, so that a crash in native code is a failure with a cause like any other."""

import ctypes
import faulthandler
import os
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from types import ModuleType

from stagecast.workflow.imports import is_own_code
from stagecast.workflow.job import Job, run_job
from stagecast.workflow.paths import Work
from stagecast.workflow.request import Request, is_large

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_REUSED_BYTES = 256 << 20


def supervise(request: Request, caller: socket.socket | None = None) -> bool:
    """Whether the job succeeded. It is killed if `caller` hangs up."""
    with tempfile.TemporaryFile("w+") as stack_trace:
        worker = os.fork()
        if worker == 0:
            succeeded = False
            try:
                faulthandler.enable(stack_trace, all_threads=False)
                _take_share_of_cores()
                _reuse_freed_memory(request)
                _hide_main_module()
                quiet_resource_tracker()
                succeeded = run_job(request)
            finally:
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(0 if succeeded else 1)
        if caller:
            threading.Thread(target=_kill_on_hangup, args=(caller, worker), daemon=True).start()
        _, wait_status = os.waitpid(worker, 0)
        status = os.waitstatus_to_exitcode(wait_status)
        if status not in (0, 1):  # it died before it could write its record
            stack_trace.seek(0)
            details = stack_trace.read()
            Job(request).record_failure(_describe_death(status, details), details)
    return status == 0


def _take_share_of_cores() -> None:
    """torch read OMP_NUM_THREADS when the server imported it, so it must be told this job's value.

    Its threads do not survive a fork, so this is done after the last fork.
    """
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))


def _reuse_freed_memory(request: Request) -> None:
    """glibc maps each large tensor anew, and the page faults take a quarter of a verification's time.

    Large weights would leave holes in the heap, so their jobs keep the default.
    """
    weights = Work(request.wildcards["model"]).weights
    if weights.exists() and not is_large(str(weights)):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _REUSED_BYTES)


def _hide_main_module() -> None:
    """Python 3.14's multiprocessing imports it in each new process, where a workflow script would rerun its job."""
    sys.modules["__main__"] = ModuleType("__main__")


def quiet_resource_tracker() -> None:
    """For a process that ends without exit handlers. The tracker removes its semaphores, and need not warn of that."""
    filters = [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker:UserWarning"]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


def _kill_on_hangup(caller: socket.socket, worker: int) -> None:
    with suppress(OSError):
        caller.recv(1)
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


def _describe_death(status: int, stack_trace: str) -> str:
    """A negative status is the number of the signal that ended the process."""
    if status > 0:
        return f"its process exited with status {status}."
    if -status == signal.SIGKILL:
        return "its process was killed, as happens when memory runs out."
    frames = [line.strip() for line in stack_trace.splitlines() if line.strip().startswith('File "')]
    own = [frame for frame in frames if is_own_code(frame.split('"')[1])]
    place = next(iter(own or frames), "")
    return f"native code crashed with {signal.Signals(-status).name}. {place}".strip()
