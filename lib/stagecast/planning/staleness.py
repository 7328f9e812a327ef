"""The changes that Snakemake cannot see. Removing a job's outputs is what makes it run again."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagecast.artifacts.hashing import canonical_json
from stagecast.artifacts.paths import ModelPaths, VariantPaths
from stagecast.artifacts.receipts import Receipt, read_receipts, withdraw_proof
from stagecast.planning.settings import StepSettings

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
    found = []
    for path, receipt in read_receipts(model).items():
        if receipt.wildcards.get("target", target) != target:
            continue
        if damaged := receipt.damaged():
            is_altered = any(Path(name).exists() for name in damaged)
            found.append(
                Stale(path, receipt, f"{damaged[0]} {'was altered' if is_altered else 'is missing'}", is_altered)
            )
        elif receipt.retry:
            found.append(Stale(path, receipt, "it failed last time"))
        elif changed := [name for each in receipt.dependencies for name in each.changes(Path())]:
            found.append(Stale(path, receipt, f"{', '.join(changed[:3])} changed"))
    return found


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


def stale_jobs(model: str, variant: VariantPaths, steps: StepSettings) -> dict[str, list[str]]:
    """Each reason to redo some of a variant's work, with the jobs that it acts on first."""
    reasons = {stale.path: stale.reason for stale in find_stale(model, variant.target)}
    jobs: dict[str, list[str]] = {}
    for path, receipt in read_receipts(model).items():
        own, wanted = receipt.wildcards, {"precision": variant.folder.name, "target": variant.target}
        if receipt.step == "page" or any(own.get(name, value) != value for name, value in wanted.items()):
            continue
        changed = ", ".join(_changes(receipt.settings, json.loads(canonical_json(steps.of(receipt.step, own)))))
        if reason := reasons.get(path) or (changed and f"{changed} changed"):
            jobs.setdefault(reason, []).append(" ".join(filter(None, [receipt.step, own.get("stage")])))
    return jobs


def _changes(before: Any, now: Any, path: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in {**before, **now}:
            yield from _changes(before.get(key), now.get(key), f"{path}.{key}".lstrip("."))
    elif before != now:
        yield _PLAIN_NAMES.get(path, path)
