"""The changes that Snakemake cannot see. Removing a job's outputs is what makes it run again."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagecast.hashing import canonical_json
from stagecast.model.config import AUTO
from stagecast.runtime.paths import ModelPaths, VariantPaths
from stagecast.workflow.receipts import Receipt, read_receipts, withdraw_proof
from stagecast.workflow.settings import StepSettings

_PLAIN_NAMES = {
    "framework": "stagecast itself",
    "checkpoint_hash": "the checkpoint's content",
    "plugin_hashes": "a plugin library",
}


@dataclass(frozen=True)
class Stale:
    path: Path  # of the receipt
    receipt: Receipt
    reason: str
    is_damage: bool = False


def find_stale(model: str, target: str) -> list[Stale]:
    receipts = read_receipts(model).items()
    own = (_own_reason(path, each) for path, each in receipts if each.wildcards.get("target", target) == target)
    return list(filter(None, own))


def _own_reason(path: Path, receipt: Receipt) -> Stale | None:
    if damaged := receipt.damaged():
        is_altered = any(Path(name).exists() for name in damaged)
        return Stale(path, receipt, f"{damaged[0]} {'was altered' if is_altered else 'is missing'}", is_altered)
    if receipt.retry:
        return Stale(path, receipt, "it failed last time")
    changed = [name for each in receipt.dependencies for name in each.changes(Path())]
    return Stale(path, receipt, f"{', '.join(changed[:3])} changed") if changed else None


def discard(stale: Stale) -> None:
    wildcards = stale.receipt.wildcards
    if stale.is_damage and stale.receipt.step in ("plan", "precision", "engine"):
        withdraw_proof(wildcards["model"], wildcards.get("precision", "*"), wildcards.get("target", "*"))
    # Of the plan's files only this one goes, so that after a dry run the results still load.
    files = [ModelPaths(wildcards["model"]).plan] if stale.receipt.step == "plan" else map(Path, stale.receipt.files)
    # Snakemake looks for missing files only behind a missing target, and every chain ends in a gate.
    gates = ModelPaths(wildcards["model"]).folder.glob(
        f"{wildcards.get('precision', '*')}/{wildcards.get('target', '*')}/checks/*gate"
    )
    for path in (*files, *(gates if stale.receipt.step not in ("page", "benchmark", "bundle") else ()), stale.path):
        path.unlink(missing_ok=True)


def is_current(model: str, job: str, steps: StepSettings) -> bool:
    """Whether a job that reads only the plan, named as its log is, still holds."""
    paths, receipts = ModelPaths(model), read_receipts(model)
    own, plan = (paths.receipts / f"{name}.json" for name in (job, "plan"))
    if own not in receipts or plan not in receipts or own.stat().st_mtime_ns < plan.stat().st_mtime_ns:
        return False
    # Planning again withdraws every report, which a look at the model is not worth for more or fewer frames.
    return not _own_reason(own, receipts[own]) and _changed_settings(receipts[own], steps) in (
        "",
        "quantization_frames",
    )


def stale_jobs(model: str, variant: VariantPaths, steps: StepSettings) -> dict[str, list[str]]:
    """Each reason to redo some of a variant's work, with the jobs that it acts on first."""
    reasons = {stale.path: stale.reason for stale in find_stale(model, variant.target)}
    jobs: dict[str, list[str]] = {}
    for path, receipt in read_receipts(model).items():
        own, wanted = receipt.wildcards, {"precision": variant.folder.name, "target": variant.target}
        is_foreign = receipt.step == "page" or (receipt.step == "search" and wanted["precision"] != AUTO)
        if is_foreign or any(own.get(name, value) != value for name, value in wanted.items()):
            continue
        changed = _changed_settings(receipt, steps)
        if reason := reasons.get(path) or (changed and f"{changed} changed"):
            jobs.setdefault(reason, []).append(" ".join(filter(None, [receipt.step, own.get("stage")])))
    return jobs


def _changed_settings(receipt: Receipt, steps: StepSettings) -> str:
    return ", ".join(_changes(receipt.settings, json.loads(canonical_json(steps.of(receipt.step, receipt.wildcards)))))


def _changes(before: Any, now: Any, path: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in {**before, **now}:
            yield from _changes(before.get(key), now.get(key), f"{path}.{key}".lstrip("."))
    elif before != now:
        yield _PLAIN_NAMES.get(path, path)
