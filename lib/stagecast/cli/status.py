"""`stagecast status`: what the next run would redo, and why. It changes nothing."""

from collections.abc import Iterator

from stagecast.verify.reports import Report
from stagecast.workflow.deployment import Deployment
from stagecast.workflow.staleness import stale_jobs


def status(select: str | None) -> Iterator[str]:
    deployment = Deployment({"select": select} if select else {})
    for model, variant in deployment.variants():
        stale = stale_jobs(model, variant, deployment.steps[model])
        verdict = Report.read(variant.report).verdict if variant.report.exists() else None
        state = "stale" if stale else f"up to date, {verdict}" if verdict else f"not verified on {variant.target}"
        yield f"{model}/{variant.folder.name}: {state}"
        yield from (f"  {reason}: {', '.join(jobs)}" for reason, jobs in stale.items())
