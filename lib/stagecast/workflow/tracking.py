"""Each deployed variant as one MLflow run."""

import atexit
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import pandas

from stagecast.errors import StagecastError
from stagecast.hashing import file_hash
from stagecast.model.config import ModelConfig, Tracking
from stagecast.report.tables import VariantResults
from stagecast.runtime.paths import ModelPaths, VariantPaths
from stagecast.verify.measurements import Role
from stagecast.workflow.closing import Outcome
from stagecast.workflow.deployment import Deployment


class DeployFailed(StagecastError):
    pass


@contextmanager
def tracked_run(settings: Tracking, name: str) -> Iterator[tuple[Any, str]]:
    """A client and a run's id. The run ends FINISHED, or FAILED on an error, or KILLED on an interrupt."""
    from mlflow import MlflowClient

    client = MlflowClient(settings.tracking_uri)
    experiment = client.get_experiment_by_name(settings.experiment)
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(settings.experiment)
    run_id = client.create_run(experiment_id, run_name=name).info.run_id
    status = "KILLED"
    try:
        yield client, run_id
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        client.set_terminated(run_id, status)


def log_variant(
    client: Any, run_id: str, model: str, config: ModelConfig, paths: VariantPaths, outcome: Outcome
) -> None:
    """Log a variant's config, figures and reports. If it failed, this then raises DeployFailed, to fail its run."""
    from mlflow.entities import Metric, Param

    settings = {
        "model_name": model,
        "precision": paths.folder.name,
        "target": paths.target,
        **config.model_dump(mode="json", exclude_defaults=True, exclude={"fit", "precisions"}),
    }
    flat = pandas.json_normalize(settings).iloc[0]
    client.log_batch(run_id, params=[Param(_key(name), str(value)) for name, value in flat.items()])
    results = next((each for each in outcome.results if each.paths == paths), None)
    error = outcome.errors.get(model)
    if results is None:
        client.set_tag(run_id, "verdict", "failed" if error else "not verified")
        if error:
            client.set_tag(run_id, "cause", error)
            raise DeployFailed(error)
        return

    client.set_tag(run_id, "verdict", results.report.verdict)
    client.set_tag(run_id, "report_sha256", file_hash(paths.report))
    metrics = [Metric(_key(name), value, timestamp=0, step=0) for name, value in _figures(results).items()]
    client.log_batch(run_id, metrics=metrics)
    for path in (paths.report, paths.manifest, ModelPaths(model).page):
        if path.exists():
            client.log_artifact(run_id, str(path))
    if results.report.failures:
        raise DeployFailed(results.report.failures[0])


def _figures(results: VariantResults) -> dict[str, float]:
    figures: dict[str, float] = {}
    for check in results.report.checks:
        if check.role in (Role.REPEAT, Role.STAGES):
            continue
        figures |= {
            f"difference/{check.subject}/{check.test}/{each.name}": each.observed
            for each in check.findings
            if each.observed is not None
        }
    for check in results.scored:
        assert check.metric
        for backend, values in ((check.ref, check.metric.reference), (check.test, check.metric.test)):
            figures |= {f"metric/{backend}/{name}": value for name, value in values.items()}
    for timing in results.timings:
        figures |= {
            f"latency/{timing.backend}/median_ms": timing.median_ms,
            f"latency/{timing.backend}/p99_ms": timing.p99_ms,
        }
    return figures


def _key(name: object) -> str:
    """MLflow takes only these characters, and at most 250."""
    return re.sub(r"[^\w./ -]", "_", str(name))[:250]


class _OpenRun(NamedTuple):
    model: str
    paths: VariantPaths
    client: Any
    run_id: str
    stack: ExitStack  # leaving it ends the run


class Tracker:
    """Holds one open run per variant, from the workflow's start to its end."""

    def __init__(self, deployment: Deployment, settings: Tracking) -> None:
        self._deployment = deployment
        self._runs: list[_OpenRun] = []
        for model, paths in deployment.variants():
            precision = paths.folder.name
            is_stale = deployment.currency(model).causes("gate", deployment.models[model].wildcards(precision))
            if is_stale:
                stack = ExitStack()
                client, run_id = stack.enter_context(tracked_run(settings, f"{model}/{precision}"))
                self._runs.append(_OpenRun(model, paths, client, run_id, stack))
        # Snakemake calls no handler when it is interrupted.
        atexit.register(self._abandon)

    def finish(self, outcome: Outcome, is_complete: bool) -> None:
        """A variant with no report and no error of its own was cut short, unless the run is complete."""
        for run in self._runs:
            has_report = any(each.paths == run.paths for each in outcome.results)
            if is_complete or has_report or run.model in outcome.errors:
                config = self._deployment.project.models[run.model]
                with suppress(DeployFailed), run.stack:
                    log_variant(run.client, run.run_id, run.model, config, run.paths, outcome)

    def _abandon(self) -> None:
        """End as KILLED the runs that are still open."""
        for run in self._runs:
            with suppress(KeyboardInterrupt), run.stack:
                raise KeyboardInterrupt
