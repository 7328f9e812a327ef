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
        self._model = model
        self._earlier = earlier
        self.records = read_records(model.name)
        self._writers = {file: record for record in self.records.values() for file in record.files}
        self._causes: dict[str, Causes] = {}

    def causes(self, step: str, wildcards: Wildcards) -> Causes:
        """The jobs that make this one stale: itself, or those before it. Empty if it is current."""
        name = job_name(step, wildcards)
        if name not in self._causes:
            record = self.records.get(name)
            self._causes[name] = self._find_causes(record) if record else {name: NEVER_RAN}
        return self._causes[name]

    def is_current(self, file: str) -> bool:
        writer = self._writers.get(file)
        return writer is not None and not self.causes(writer.step, writer.wildcards)

    def is_from_this_run(self, record: JobRecord) -> bool:
        return self._earlier is not None and record.attempt not in self._earlier

    def _find_causes(self, record: JobRecord) -> Causes:
        causes: Causes = {}
        for file in record.inputs:
            if writer := self._writers.get(file):
                causes |= self.causes(writer.step, writer.wildcards)
        reason = self._own_reason(record)
        # Where an earlier job is stale, that is the cause, and its changed output is only the effect.
        if not reason and not causes:
            reason = self._changed_input(record)
        if reason:
            causes[record.name] = reason
        return causes

    def _own_reason(self, record: JobRecord) -> str | None:
        if record.error:
            return "it failed"
        settings = self._model.settings(record.step, record.wildcards)
        changed = list(_differences(record.settings, settings))
        if not changed:
            changed = [name for each in record.dependencies for name in each.changes(PROJECT)]
        if changed:
            distinct = list(dict.fromkeys(changed))
            return f"{', '.join(distinct[:3])} changed"
        for file, known in record.files.items():
            found = file_hash(Path(file))
            if found != known:
                return f"{file} is missing" if found == ABSENT else f"{file} was altered"
        # A job that asks to be repeated means the next run. Otherwise this run could never end.
        return None if self.is_from_this_run(record) else record.again

    def _changed_input(self, record: JobRecord) -> str | None:
        for file, known in record.inputs.items():
            if file not in self._writers:
                return f"no job has a record of {file}"
            if file_hash(Path(file)) != known:
                return f"{file} changed"
        return None


def _differences(before: Any, now: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """The dotted names of the settings that differ."""
    if isinstance(before, dict) and isinstance(now, dict):
        for key in {**before, **now}:
            if key in before and key in now:
                yield from _differences(before[key], now[key], (*path, key))
            else:
                yield ".".join((*path, key))
    elif not _is_same(before, now):
        yield _PLAIN_NAMES.get(path[-1], ".".join(path))


def _is_same(before: Any, now: Any) -> bool:
    """Unlike `==`, this tells 1 from 1.0 and True, and takes NaN for equal to NaN."""
    return type(before) is type(now) and (before == now or repr(before) == repr(now))
