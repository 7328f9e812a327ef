"""Whether a found graph exports, equals PyTorch, and is one that TensorRT takes.

Planning finds out by running the graph's own `export` and `verify_export` jobs ahead of time, so that Snakemake need
not run them again. The job server runs those of several graphs in parallel.
"""

import math
import os
import re
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import onnx
import torch

from stagecast.atomic import read_json, write_json
from stagecast.errors import BackendError, ExportError, MissingPluginError, StagecastError
from stagecast.hashing import file_hash
from stagecast.model.config import Onnx, TensorRT, Verification
from stagecast.runtime.backends.target import PORTABLE, RTX, installed_version, resolve_target
from stagecast.runtime.backends.tensorrt_builder import PARSE_ADVICE, parse_graph
from stagecast.runtime.backends.tensorrt_library import library_for
from stagecast.runtime.records import GraphRecord
from stagecast.verify.gates import Gates
from stagecast.verify.measurements import Measurements
from stagecast.verify.verdict import judge_check
from stagecast.workflow.job import Job, run_job
from stagecast.workflow.job_record import JobRecord, read_record
from stagecast.workflow.launch import ask_server
from stagecast.workflow.paths import Work, graph_record, job_name
from stagecast.workflow.recording import CALIBRATE, VERIFY
from stagecast.workflow.request import SERVER_VARIABLE, Request
from stagecast.workflow.step import step_type

STEP, FILE = "trial", "reason.json"
# The size of what these give depends on the values, so an engine with one would wait for the host.
DATA_DEPENDENT_OPS = {"NonZero", "Unique", "NonMaxSuppression", "Compress"}
_IN_THIS_PROCESS = threading.Lock()  # neither the exporter nor the watcher can be shared


class GraphTrials:
    """`caveats` are the outputs that the model exempts from comparison."""

    def __init__(self, job: Job, options: Onnx, caveats: dict[str, str]) -> None:
        self._job = job
        self._work = Work(job.model)
        self._caveats = caveats
        self._export = step_type("export").model_validate({"onnx": options})
        self._verify = step_type("verify_export").model_validate({"input_shapes": {}})
        # TensorRT-RTX parses without a GPU, which planning does not have on a cluster.
        parsing = TensorRT(package="tensorrt-rtx", gpu=PORTABLE) if installed_version(RTX) else TensorRT()
        self._parse_target = resolve_target(parsing)
        self._parser_lock = threading.Lock()

    def reasons_to_refuse(self, stages: Sequence[str]) -> list[str | None]:
        """For each stage, why it cannot be a graph, or None. Planning must have written the stages' files."""
        cores = torch.get_num_threads()
        if SERVER_VARIABLE not in os.environ or not stages:
            return [self._stored_reason(stage, cores) for stage in stages]
        threads_each = math.ceil(cores / len(stages))
        with ThreadPoolExecutor(cores) as pool:
            reasons = pool.map(partial(self._stored_reason, threads=threads_each), stages)
            with self._parser_lock:
                library_for(self._parse_target)  # TensorRT loads while the first graph is exported
            return list(reasons)

    def _stored_reason(self, stage: str, threads: int) -> str | None:
        """The stage is tried only if the store has no answer, so a refused graph is not exported in every run."""
        work = self._work
        files = [work.module(stage), work.declaration(stage), work.frames(CALIBRATE, stage), work.frames(VERIFY, stage)]
        key = [stage, self._export, self._parse_target, self._caveats, [file_hash(file) for file in files]]

        def write(folder: Path) -> bool:
            write_json(folder / FILE, self._try(stage, threads))
            return True

        with tempfile.TemporaryDirectory() as folder:
            if not self._job.store.restore(STEP, key, Path(folder)):
                self._job.store.produce(STEP, key, Path(folder), write)
            return read_json(Path(folder, FILE))

    def _try(self, stage: str, threads: int) -> str | None:
        work = self._work
        graph = work.exported(stage)
        planned = {"module": work.module(stage), "declaration": work.declaration(stage)}
        exported = {"onnx": graph, "record": graph_record(graph)}
        checks = work.export_checks(stage)
        export_inputs = planned | {"frames": work.frames(CALIBRATE, stage)}
        verify_inputs = planned | exported | {"frames": work.frames(VERIFY, stage)}
        export = self._job.trial("export", stage, self._export, export_inputs, exported)
        verify = self._job.trial("verify_export", stage, self._verify, verify_inputs, {"checks": checks})
        try:
            _run(export, threads)
            self._parse(graph)
            _run(verify, threads)
            reason = self._difference(Measurements.read(checks))
        except (ExportError, BackendError) as error:
            reason = _as_note(str(error), stage, graph)
        if reason:
            _remove_traces(export)
            _remove_traces(verify)
        return reason

    def _parse(self, graph: Path) -> None:
        for node in onnx.load(graph, load_external_data=False).graph.node:
            if node.op_type in DATA_DEPENDENT_OPS:
                raise BackendError(f"the size of what its node '{node.name}' gives depends on the values")
        # Plugins are not loaded here. The job that builds the engine has them.
        with self._parser_lock, suppress(MissingPluginError):
            parse_graph(graph, GraphRecord.read(graph_record(graph)).signature, self._parse_target)

    def _difference(self, measured: Measurements) -> str | None:
        for check in measured.checks:
            judged = judge_check(check, Gates(Verification(), "fp32", self._caveats))
            if judged.status == "failed":
                problem = check.error or next(each for each in judged.findings if each.status == "failed")
                return f"its export does not compute what it does: {problem}"
        return None


def _run(request: Request, threads: int) -> None:
    succeeded = ask_server(request, threads)
    if succeeded is None:
        with _IN_THIS_PROCESS:
            succeeded = run_job(request)
    if not succeeded:
        record = JobRecord.read(_record_of(request))
        kind = ExportError if record.is_export_error else StagecastError
        raise kind(record.cause)


def _remove_traces(request: Request) -> None:
    """Remove what a job wrote in the work folder, with its record and its log."""
    if record := read_record(_record_of(request)):
        for path in [*map(Path, record.files), record.path, Path(request.log)]:
            path.unlink(missing_ok=True)


def _record_of(request: Request) -> Path:
    return Work(request.wildcards["model"]).job_record(job_name(request.step, request.wildcards))


def _as_note(message: str, stage: str, graph: Path) -> str:
    """Reword an error for the note about a refused module. The stage and the file that it names will be gone."""
    message = message.replace(f"stage '{stage}' does", "it does").replace(f"stage '{stage}': ", "")
    message = message.replace(f"parse {graph}.\n ", "parse it:").replace(f"{graph}: ", "")
    # Advice on stages does not apply, since the call stays in PyTorch by itself.
    message = message.removesuffix(f"\n  {PARSE_ADVICE}")
    return re.sub(r", or move the call to a TorchStage|\. [^.]*TorchStage[^.]*", "", message)
