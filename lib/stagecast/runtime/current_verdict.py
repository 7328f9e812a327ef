"""The verdict that holds for a variant now. A result counts for as long as its hashes match the manifest's."""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from stagecast.runtime.paths import VariantPaths
from stagecast.runtime.records import Manifest, Record, by_name


class _Check(BaseModel):
    status: str


class _Result(Record):
    """What a report, an evaluation and a recheck have in common."""

    verdict: str | None = None
    checks: list[_Check] = []
    files: dict[str, str] | None = None
    covers: str | None = None  # absent in format version 1

    def is_about(self, manifest: Manifest) -> bool:
        if self.covers:
            return self.covers == manifest.identity()
        has_same_files = self.files is None or by_name(self.files) == by_name(manifest.files)
        return manifest.format_version == 1 and has_same_files

    @property
    def has_failed(self) -> bool:
        return self.verdict == "failed" or any(check.status == "failed" for check in self.checks)


class CurrentVerdict(NamedTuple):
    verdict: str | None  # None where nothing has verified these files
    source: Path  # the file that says so


def is_about(result: Path, manifest: Manifest) -> bool:
    """Whether the result exists, and was measured on the files that the manifest lists now."""
    return result.exists() and _Result.read(result).is_about(manifest)


def has_failed(result: Path) -> bool:
    return result.exists() and _Result.read(result).has_failed


def current_verdict(paths: VariantPaths, manifest: Manifest) -> CurrentVerdict:
    """The report's verdict, unless a later evaluation or `stagecast verify` of the same files has failed."""
    for later in (paths.evaluation, paths.recheck):
        if is_about(later, manifest) and has_failed(later):
            return CurrentVerdict("failed", later)
    if not is_about(paths.report, manifest):
        return CurrentVerdict(None, paths.report)
    return CurrentVerdict(_Result.read(paths.report).verdict, paths.report)
