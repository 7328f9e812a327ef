"""The user's code that a failure points at. A browser cannot open a source file at a line, so the page quotes it."""

import inspect
import linecache
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from stagecast.runtime.paths import ModelPaths
from stagecast.verify.reports import Report

MOST_LINES = 12


@dataclass(frozen=True)
class Excerpt:
    anchor: str
    address: str  # of the file, from the page
    text: str  # empty if there is no such file, as for a notebook's cell


def failed_code(reports: Sequence[Report]) -> dict[str, Excerpt]:
    """An excerpt for each place, written as `file:line`, that a failure points at."""
    excerpts: dict[str, Excerpt] = {}
    for report in reports:
        for failure in report.failures:
            place = report.source_of(failure)
            if not place or place in excerpts:
                continue
            file, _, line = place.rpartition(":")
            address = quote(os.path.relpath(file, ModelPaths(report.model).folder))
            excerpts[place] = Excerpt(f"source-{len(excerpts)}", address, _function_at(file, int(line)))
    return excerpts


def _function_at(file: str, first: int) -> str:
    linecache.checkcache(file)
    lines = linecache.getlines(file)[first - 1 :]
    if not lines:
        return ""
    function = textwrap.dedent("".join(inspect.getblock(lines))).splitlines()
    return "\n".join(f"{number:4}  {line}" for number, line in enumerate(function[:MOST_LINES], start=first))
