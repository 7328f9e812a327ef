"""report.json, evaluation.json and benchmark.json. docs/results.md describes them."""

import re
import shlex
from typing import Any, Literal

from pydantic import BaseModel

from stagecast.runtime.records import PlacedLayer, Record
from stagecast.verify.gates import Finding
from stagecast.verify.measurements import MetricDrop, Role

Verdict = Literal["passed", "partial", "failed"]
EVALUATION = "the evaluation"  # how its failures begin, among those of a report


class JudgedCheck(BaseModel):
    subject: str
    role: Role
    ref: str
    test: str
    status: Literal["held", "failed", "skipped"]
    executed_by: dict[str, str]
    frames: int
    error: str | None
    findings: list[Finding]
    metric: MetricDrop | None


class StageSummary(BaseModel):
    name: str
    kind: Literal["graph", "torch"]
    precision: str = "fp32"
    engine: str | None = None  # "executed", or else the build's status
    accelerated: bool = False
    rewrites: dict[str, int] = {}
    islands: dict[str, list[str]] = {}
    layers: list[PlacedLayer] = []
    ran_in: dict[str, str] = {}  # by layer, where the engine inspector shows it


class Report(Record):
    verdict: Verdict
    model: str
    precision: str
    target: str
    failures: list[str]
    suggestion: str | None
    not_checked: list[str]
    caveats: dict[str, str]
    fallbacks: list[str]
    notes: list[str]
    stages: list[StageSummary]
    checks: list[JudgedCheck]
    files: dict[str, str]  # the hashes of what the verdict is about
    covers: str | None = None  # the identity of its manifest, from format version 2 on
    provenance: dict[str, Any]
    sources: dict[str, str] = {}  # as in the plan

    def source_of(self, failure: str) -> str | None:
        """The `file:line` of the graph, or of the whole model, with whose name the failure's text begins."""
        return self.sources.get(re.split("[,:]", failure, maxsplit=1)[0])

    def debug_command(self) -> str | None:
        """None unless values differ, which is all that `debug` can trace."""
        if any(check.status == "failed" and not check.error for check in self.checks):
            return shlex.join(["stagecast", "debug", self.model, self.precision])
        return None


class Evaluation(Record):
    checks: list[JudgedCheck]
    covers: str | None = None

    def failures(self) -> list[str]:
        return [f"{check.test}: {each}" for check in self.checks for each in check.findings if each.status == "failed"]


class Timing(BaseModel):
    backend: str
    precision: str
    median_ms: float
    p99_ms: float
    calls: int
    stages_ms: dict[str, float]
    executed_by: dict[str, str]
    capture_blocker: str | None


class Timings(Record):
    target: str
    timings: list[Timing]
    covers: str | None = None
