"""The changes that Snakemake cannot see. Removing a job's outputs is what makes it run again."""

from dataclasses import dataclass
from pathlib import Path

from stagecast.artifacts.paths import ModelPaths
from stagecast.artifacts.receipts import Receipt, read_receipts, withdraw_proof
from stagecast.records import Plan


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
        elif receipt.step == "plan":
            plan = Plan.read(ModelPaths(model).plan)
            if changed := [*plan.code.changes(Path()), *plan.data.changes(Path())]:
                found.append(Stale(path, receipt, f"{', '.join(changed[:3])} changed"))
    return found


def discard(stale: Stale) -> None:
    wildcards = stale.receipt.wildcards
    if stale.is_damage and stale.receipt.step in ("plan", "precision", "engine"):
        withdraw_proof(wildcards["model"], wildcards.get("precision", "*"), wildcards.get("target", "*"))
    # Of the plan's files only this one goes, so that after a dry run the results still load.
    files = [ModelPaths(wildcards["model"]).plan] if stale.receipt.step == "plan" else map(Path, stale.receipt.files)
    for path in (*files, stale.path):
        path.unlink(missing_ok=True)
