"""What every step has around it: the store, a watcher, a record, a log, and readable errors."""

from __future__ import annotations

import json
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_origin, get_type_hints

from pydantic import TypeAdapter

from stagecast.errors import ExportError, StagecastError, describe
from stagecast.hashing import file_hash, recall_hashes
from stagecast.model.dependencies import Dependencies
from stagecast.runtime.backends.target import Target
from stagecast.verify.measurements import Measurements
from stagecast.workflow.gpu_lock import own_gpu
from stagecast.workflow.imports import is_own_code, is_stored_code, place_in_code
from stagecast.workflow.job_log import add_to_log, logging_to
from stagecast.workflow.job_record import JobRecord, read_record
from stagecast.workflow.ledger import Ledger
from stagecast.workflow.paths import HASH_MEMO, PROJECT, Work, job_name
from stagecast.workflow.released import files_of_first_release
from stagecast.workflow.request import SHOWS_PROGRESS, Request
from stagecast.workflow.step import Step, step_type
from stagecast.workflow.store import Store
from stagecast.workflow.watcher import ANYWHERE, Watcher

if TYPE_CHECKING:
    from stagecast.runtime.records import Record

NOTICED = "noticed.json"  # in an entry of the store: what the user's code read
_DEPENDENCIES = TypeAdapter(list[Dependencies])


class Job:
    """One step on one set of wildcards."""

    def __init__(self, request: Request) -> None:
        self._request, self.wildcards = request, request.wildcards
        self.store = Store(Path(request.site["store"]).expanduser())
        self.watcher = Watcher(PROJECT)
        self.record = JobRecord(step=request.step, wildcards=request.wildcards, settings=json.loads(request.settings))
        self.written: list[Path] = []  # beside the outputs
        self._previous_files = previous.files if (previous := read_record(self.record.path)) else {}
        self._planned_code: list[Dependencies] = []
        self._ledgers: list[Ledger] = []

    @property
    def model(self) -> str:
        return self.wildcards["model"]

    @property
    def stage(self) -> str:
        return self.wildcards["stage"]

    def gpu(self, target: Target, alone: bool = False) -> AbstractContextManager[None]:
        site = self._request.site
        return own_gpu([] if target.is_portable else site["cards"], site["jobs_per_gpu"], alone)

    def ledger(self, root: Path) -> Ledger:
        """For writing outside the work folder, where a user's own files may lie."""
        self._ledgers.append(ledger := Ledger(root, files_of_first_release(self.model) | self._previous_files))
        return ledger

    def expect_code(self, planned: Dependencies) -> None:
        """The job fails unless these files are as planning found them, both now and at its end."""
        self._planned_code.append(planned)
        self.watcher.require_unchanged([planned])

    def depend_on(self, group: str) -> Dependencies:
        """Where some of the group's reading cannot be watched, the job runs again each time."""
        self.record.dependencies.append(found := self.watcher.dependencies(group))
        if found.unwatched:
            self.record.again = f"it reads through {', '.join(found.unwatched[:3])}, which cannot be watched"
        return found

    def write(self, record: Record, path: Path) -> None:
        """Write a file that is not among the rule's outputs, and list it in the job's record."""
        record.write(path)
        self.written.append(path)

    def keep_measurements(self, measured: Measurements, path: Path) -> None:
        measured.write(path)
        if any(check.error for check in measured.checks):
            self.record.again = "a check could not run"

    def execute(self) -> None:
        step, record = step_type(self.record.step), self.record
        inputs, outputs = _named(step.Inputs, self._request.inputs), _named(step.Outputs, self._request.outputs)
        hashes = {name: [file_hash(Path(path)) for path in paths] for name, paths in self._request.inputs.items()}
        for name, paths in self._request.inputs.items():
            record.inputs |= dict(zip(paths, hashes[name], strict=True))
        if step.is_stored:
            self._through_store([self.wildcards.get("stage"), record.settings, hashes], inputs, outputs)
        else:
            self._run(inputs, outputs)
        published = [path for ledger in self._ledgers for path in ledger.written]
        record.files = {str(path): file_hash(path) for path in (*outputs, *self.written, *published)}
        self._remove_leftovers()
        record.write(record.path)

    def trial(
        self, step: str, stage: str, settings: Step, inputs: Mapping[str, Path], outputs: Mapping[str, Path]
    ) -> Request:
        """A later job of this model, to be run now. It leaves the record that Snakemake's own run of it would."""
        files = [{name: [str(path)] for name, path in each.items()} for each in (inputs, outputs)]
        wildcards = {"model": self.model, "stage": stage}
        log = Work(self.model).log(job_name(step, wildcards))
        return Request(
            step, wildcards, settings.model_dump_json(), files[0], files[1], str(log), self._request.site, is_trial=True
        )

    def record_failure(self, cause: str, details: str) -> None:
        place = "/".join(self.wildcards[name] for name in ("model", "precision", "stage") if name in self.wildcards)
        self.record.error, self.record.files = f"{place}, {self.record.step}: {cause}", self._previous_files
        is_shown_later = self._request.site[SHOWS_PROGRESS]
        try:
            self.record.write(self.record.path)
            add_to_log(Path(self._request.log), f"{details}\n{self.record.error}")
        except OSError:  # the disk may be full
            is_shown_later = False
        if not is_shown_later and not self._request.is_trial:
            print(f"error: {self.record.error}", file=sys.stderr)

    def _run(self, inputs: Any, outputs: Any) -> None:
        step = step_type(self.record.step).model_validate(self.record.settings)
        with self.watcher.active():
            step.run(self, inputs, outputs)
        self.watcher.require_unchanged(self._planned_code)
        # Planning checks again whatever cannot be watched, and what it computed is among the inputs.
        self.record.dependencies.append(self.watcher.dependencies(ANYWHERE))

    def _through_store(self, key: Any, inputs: Any, outputs: Any) -> None:
        step, destination = self.record.step, outputs[0].parent
        if (files := self.store.find(step, key)) and self._still_holds(files):
            self.record.reused = True
            self._hand_out(files, destination)
            return
        self.store.drop(step, key)
        with self.store.draft(step, key) as draft:
            self._run(inputs, outputs._make(draft / path.name for path in outputs))
            self._hand_out(sorted(draft.iterdir()), destination)
            if not self.record.again:
                (draft / NOTICED).write_bytes(_DEPENDENCIES.dump_json(self.record.dependencies))
                self.store.keep(draft, step, key)

    def _still_holds(self, files: list[Path]) -> bool:
        noticed = _DEPENDENCIES.validate_json((files[0].parent / NOTICED).read_bytes())
        if any(each.changes(PROJECT) for each in noticed):
            return False
        self.record.dependencies = noticed
        return True

    def _hand_out(self, files: list[Path], destination: Path) -> None:
        self.written += [self.store.hand_out(file, destination) for file in files if file.name != NOTICED]

    def _remove_leftovers(self) -> None:
        for name, known in self._previous_files.items():
            is_work = Path(name).is_relative_to(Work(self.model).folder) and ".." not in Path(name).parts
            if is_work and name not in self.record.files and file_hash(Path(name)) == known:
                Path(name).unlink()


def run_job(request: Request) -> bool:
    """Whether it succeeded. Either way its record says so."""
    started = time.monotonic()
    recall_hashes(HASH_MEMO)
    job = Job(request)
    with _recording_failure(job):
        with logging_to(Path(request.log), with_output=request.site[SHOWS_PROGRESS]):
            job.execute()
        outcome = "reused from the store" if job.record.reused else "done"
        add_to_log(Path(request.log), f"{outcome} in {time.monotonic() - started:.1f} s")
    return job.record.error is None


@contextmanager
def _recording_failure(job: Job) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # the user's code may call sys.exit
        job.record.is_export_error = isinstance(error, ExportError)
        job.record_failure(_explain(error), traceback.format_exc())


def _named(declared: Any, given: dict[str, list[str]]) -> Any:
    """The rule's files, as the step declares them. A name that only one of the two has is an error."""
    hints = get_type_hints(declared)
    if hints.keys() != given.keys():
        raise TypeError(f"the rule has {sorted(given)}, but the step declares {sorted(hints)}")
    paths = {name: [Path(path) for path in given[name]] for name in hints}
    return declared(**{name: paths[name] if get_origin(hints[name]) is list else paths[name][0] for name in hints})


def _explain(error: BaseException) -> str:
    if isinstance(error, StagecastError):
        return describe(error)
    if isinstance(error, OSError) and error.errno in (28, 122):  # ENOSPC, EDQUOT
        return "the disk is full. Free some space (`stagecast prune --days 0` empties the store) and run again."
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if is_own_code(each.filename) or is_stored_code(each.filename)]
    frame = (own or frames)[-1]
    return f"{describe(error)} (at {place_in_code(frame.filename, frame.lineno, frame.name)})"
