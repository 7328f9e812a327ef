"""Whether a job is current, from content alone. The run and `status` both ask here, and nowhere else."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from stagecast.hashing import ABSENT, file_hash
from stagecast.workflow.job_record import JobRecord, read_records
from stagecast.workflow.paths import PROJECT, job_name
from stagecast.workflow.step import ConfiguredModel, Wildcards

NEVER_RAN = "it has not run"
_PLAIN_NAMES = {"framework": "stagecast itself", "plugin_hashes": "a plugin library"}
Causes = dict[str, str]  # a job's name, to why it must run


class Currency:
    """One model's jobs as they stand now. `earlier` are the attempts from before this run, if one is under way."""

    def __init__(self, model: ConfiguredModel, earlier: Collection[str] | None = None) -> None:
        self._model, self._earlier = model, earlier
        self.records = read_records(model.name)
        self._writers = {file: record for record in self.records.values() for file in record.files}
        self._causes: dict[str, Causes] = {}

    def causes(self, step: str, wildcards: Wildcards) -> Causes:
        """The jobs that make this one stale: itself, or those before it. Empty if it is current."""
        name = job_name(step, wildcards)
        if name not in self._causes:
            self._causes[name] = self._find_causes(self.records[name]) if name in self.records else {name: NEVER_RAN}
        return self._causes[name]

    def is_current(self, file: str) -> bool:
        writer = self._writers.get(file)
        return writer is not None and not self.causes(writer.step, writer.wildcards)

    def is_from_this_run(self, record: JobRecord) -> bool:
        return self._earlier is not None and record.attempt not in self._earlier

    def _find_causes(self, record: JobRecord) -> Causes:
        causes: Causes = {}
        for writer in (self._writers[file] for file in record.inputs if file in self._writers):
            causes |= self.causes(writer.step, writer.wildcards)
        own = self._own_reason(record) or (None if causes else self._changed_input(record))
        return causes | ({record.name: own} if own else {})

    def _own_reason(self, record: JobRecord) -> str | None:
        if record.error:
            return "it failed"
        settings = self._model.settings(record.step, record.wildcards)
        changed = list(_differences(record.settings, settings))
        changed = changed or [name for each in record.dependencies for name in each.changes(PROJECT)]
        if changed:
            distinct = list(dict.fromkeys(changed))
            return f"{', '.join(distinct[:3])} changed"
        for file, known in record.files.items():
            if (found := file_hash(Path(file))) != known:
                return f"{file} {'is missing' if found == ABSENT else 'was altered'}"
        return None if self.is_from_this_run(record) else record.again

    def _changed_input(self, record: JobRecord) -> str | None:
        for file, known in record.inputs.items():
            if file not in self._writers:
                return f"no job has a record of {file}"
            if file_hash(Path(file)) != known:
                return f"{file} changed"
        return None


def _differences(before: Any, now: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in {**before, **now}:
            if key in before and key in now:
                yield from _differences(before[key], now[key], (*path, key))
            else:
                yield ".".join((*path, key))
    elif type(before) is not type(now) or (before != now and repr(before) != repr(now)):
        yield _PLAIN_NAMES.get(path[-1], ".".join(path))
