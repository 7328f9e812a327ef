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
_DISK_FULL = (28, 122)  # ENOSPC and EDQUOT


class Job:
    """One step for one model, graph or variant. A step's `run` is given it.

    Attributes:
        wildcards: Snakemake's, such as `model`, `precision` and `stage`.
        store: Where results are kept between runs.
        watcher: Notices what the user's code reads.
        record: Is written when the job ends.
        written: The files that it wrote besides the rule's outputs. A step that is not stored adds its own.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self.wildcards = request.wildcards
        self.store = Store(Path(request.site["store"]).expanduser())
        self.watcher = Watcher(PROJECT)
        self.record = JobRecord(step=request.step, wildcards=request.wildcards, settings=json.loads(request.settings))
        self.written: list[Path] = []
        previous = read_record(self.record.path)
        self._previous_files = previous.files if previous else {}
        self._planned_code: list[Dependencies] = []
        self._ledgers: list[Ledger] = []

    @property
    def model(self) -> str:
        return self.wildcards["model"]

    @property
    def stage(self) -> str:
        return self.wildcards["stage"]

    def gpu(self, target: Target, alone: bool = False) -> AbstractContextManager[None]:
        """Hold a place on a card, or with `alone` the whole card. A portable target needs none."""
        site = self._request.site
        return own_gpu([] if target.is_portable else site["cards"], site["jobs_per_gpu"], alone)

    def ledger(self, root: Path) -> Ledger:
        """For writing outside the work folder, where a user's own files may lie."""
        ledger = Ledger(root, files_of_first_release(self.model) | self._previous_files)
        self._ledgers.append(ledger)
        return ledger

    def expect_code(self, planned: Dependencies) -> None:
        """The job fails unless these files are as planning found them, both now and at its end."""
        self._planned_code.append(planned)
        self.watcher.require_unchanged([planned])

    def depend_on(self, group: str) -> Dependencies:
        """Record what was read in one of the watcher's groups. If some of it is unknown, every run repeats the job."""
        found = self.watcher.dependencies(group)
        self.record.dependencies.append(found)
        if found.unwatched:
            self.record.again = f"it reads through {', '.join(found.unwatched[:3])}, which cannot be watched"
        return found

    def write(self, record: Record, path: Path) -> None:
        """Write a file that is not among the rule's outputs, and list it in the job's record."""
        record.write(path)
        self.written.append(path)

    def keep_measurements(self, measured: Measurements, path: Path) -> None:
        """Write them. A check that could not run may work next time, so the next run then repeats the job."""
        measured.write(path)
        if any(check.error for check in measured.checks):
            self.record.again = "a check could not run"

    def execute(self) -> None:
        """Run the step, or take its result from the store, and write the record."""
        record = self.record
        step = step_type(record.step)
        inputs = _named(step.Inputs, self._request.inputs)
        outputs = _named(step.Outputs, self._request.outputs)
        hashes = {name: [file_hash(Path(path)) for path in paths] for name, paths in self._request.inputs.items()}
        for name, paths in self._request.inputs.items():
            record.inputs |= dict(zip(paths, hashes[name], strict=True))
        if step.is_stored:
            key = [self.wildcards.get("stage"), record.settings, hashes]
            self._reuse_or_run(key, inputs, outputs)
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
        wildcards = {"model": self.model, "stage": stage}
        return Request(
            step=step,
            wildcards=wildcards,
            settings=settings.model_dump_json(),
            inputs={name: [str(path)] for name, path in inputs.items()},
            outputs={name: [str(path)] for name, path in outputs.items()},
            log=str(Work(self.model).log(job_name(step, wildcards))),
            site=self._request.site,
            is_trial=True,
        )

    def record_failure(self, cause: str, details: str) -> None:
        """`details`, such as a traceback, go only to the log."""
        place = "/".join(self.wildcards[name] for name in ("model", "precision", "stage") if name in self.wildcards)
        self.record.error = f"{place}, {self.record.step}: {cause}"
        self.record.files = self._previous_files  # so that a later attempt still knows them for its own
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
        # Not `depend_on`: where reads cannot be watched, planning runs every time, and the hash of what the model
        # computed there is among this job's inputs.
        self.record.dependencies.append(self.watcher.dependencies(ANYWHERE))

    def _reuse_or_run(self, key: Any, inputs: Any, outputs: Any) -> None:
        step = self.record.step
        destination = outputs[0].parent
        if self._reuse(key, destination):
            return
        self.store.drop(step, key)
        with self.store.draft(step, key) as draft:
            drafted_outputs = type(outputs)(*(draft / path.name for path in outputs))
            self._run(inputs, drafted_outputs)
            self._hand_out(sorted(draft.iterdir()), destination)
            if not self.record.again:
                (draft / NOTICED).write_bytes(_DEPENDENCIES.dump_json(self.record.dependencies))
                self.store.keep(draft, step, key)

    def _reuse(self, key: Any, destination: Path) -> bool:
        """Take the stored result, if there is one and nothing that the user's code read for it has changed."""
        files = self.store.find(self.record.step, key)
        if not files:
            return False
        noticed = _DEPENDENCIES.validate_json((files[0].parent / NOTICED).read_bytes())
        if any(each.changes(PROJECT) for each in noticed):
            return False
        self.record.dependencies = noticed
        self.record.reused = True
        self._hand_out(files, destination)
        return True

    def _hand_out(self, files: list[Path], destination: Path) -> None:
        self.written += [self.store.hand_out(file, destination) for file in files if file.name != NOTICED]

    def _remove_leftovers(self) -> None:
        """Remove the work files that the last attempt wrote and this one did not, unless someone has changed them."""
        for name, known_hash in self._previous_files.items():
            path = Path(name)
            is_work = path.is_relative_to(Work(self.model).folder) and ".." not in path.parts
            if is_work and name not in self.record.files and file_hash(path) == known_hash:
                path.unlink()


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
    fields = {}
    for name, hint in hints.items():
        paths = [Path(path) for path in given[name]]
        fields[name] = paths if get_origin(hint) is list else paths[0]
    return declared(**fields)


def _explain(error: BaseException) -> str:
    if isinstance(error, StagecastError):
        return describe(error)
    if isinstance(error, OSError) and error.errno in _DISK_FULL:
        return "the disk is full. Free some space (`stagecast prune --days 0` empties the store) and run again."
    # Any other error is shown with the innermost line of the user's own code, if the traceback has one.
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if is_own_code(each.filename) or is_stored_code(each.filename)]
    frame = (own or frames)[-1]
    return f"{describe(error)} (at {place_in_code(frame.filename, frame.lineno, frame.name)})"
