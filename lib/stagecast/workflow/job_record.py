"""What a job read, what it wrote and how it ended. Whether it is current follows from this alone."""

import uuid
from pathlib import Path
from typing import Any

from pydantic import Field

from stagecast.errors import ArtifactError
from stagecast.model.dependencies import Dependencies
from stagecast.runtime.records import Record
from stagecast.workflow.paths import Work, job_name


class JobRecord(Record):
    attempt: str = Field(default_factory=lambda: uuid.uuid4().hex)  # tells one run of the job from the next
    step: str
    wildcards: dict[str, str]
    settings: dict[str, Any]
    inputs: dict[str, str] = {}  # paths to hashes
    files: dict[str, str] = {}  # those that it wrote
    dependencies: list[Dependencies] = []  # what the user's code read
    reused: bool = False  # the store had the result
    again: str | None = None  # why the next run must repeat it, whatever has changed
    error: str | None = None  # its place, a colon and the cause
    is_export_error: bool = False  # the module cannot be a graph

    @property
    def name(self) -> str:
        return job_name(self.step, self.wildcards)

    @property
    def cause(self) -> str:
        """The error without its place."""
        return str(self.error).partition(": ")[2]

    @property
    def path(self) -> Path:
        return Work(self.wildcards["model"]).job_record(self.name)


def read_record(path: Path) -> JobRecord | None:
    """A job whose record is lost or damaged simply runs again."""
    try:
        return JobRecord.read(path)
    except ArtifactError:
        return None


def read_records(model: str) -> dict[str, JobRecord]:
    """By the job's name. Records that came with a copy of another model's folder are left out."""
    records = [read_record(path) for path in sorted(Work(model).jobs.glob("*.json"))]
    return {record.name: record for record in records if record and record.wildcards["model"] == model}
