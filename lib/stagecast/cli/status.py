"""`stagecast status`: what the next run would redo, and why. It changes nothing."""

from collections import defaultdict
from collections.abc import Iterator

from stagecast.runtime.current_verdict import current_verdict
from stagecast.runtime.paths import INDEX_PAGE, SUMMARY
from stagecast.runtime.records import Manifest
from stagecast.workflow.currency import NEVER_RAN, Causes
from stagecast.workflow.deployment import Deployment, is_overview_whole


def status(select: str | None) -> Iterator[str]:
    deployment = Deployment({"select": select} if select else {})
    is_all_current = True
    for name, model in deployment.models.items():
        currency = deployment.currency(name)
        is_stale = False
        for precision in model.config.precisions:
            variant = model.variant(precision)
            wildcards = model.wildcards(precision)
            causes = currency.causes("verdict", wildcards)
            verdict = None if causes else current_verdict(variant, Manifest.read(variant.manifest)).verdict
            if verdict not in (None, "failed"):  # a failed verdict never passes the gate, yet it is up to date
                causes = currency.causes("gate", wildcards)
            if not causes:
                yield f"{name}/{precision}: up to date, {verdict}"
            elif not variant.report.exists() and set(causes.values()) == {NEVER_RAN}:
                yield f"{name}/{precision}: not verified on {variant.target}"
            else:
                yield f"{name}/{precision}: stale"
                yield from _by_reason(causes, variant.target)
            if causes:
                is_stale = True
        if is_stale:
            is_all_current = False
        elif causes := currency.causes("page", {"model": name}):
            yield f"{name}'s page: stale"
            yield from _by_reason(causes, model.target.name)
    if is_all_current and not is_overview_whole():
        yield f"the overview: stale\n  {INDEX_PAGE} or {SUMMARY} is missing or was altered"


def _by_reason(causes: Causes, target: str) -> Iterator[str]:
    jobs = defaultdict(list)
    for job, reason in causes.items():
        jobs[reason].append(job.replace(f"-{target}", ""))
    return (f"  {reason}: {', '.join(names)}" for reason, names in jobs.items())
