"""Each deployed variant as one MLflow run."""

import atexit
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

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
    run_id, status = client.create_run(experiment_id, run_name=name).info.run_id, "KILLED"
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
    """Raises DeployFailed, once all is logged, if the variant did."""
    from mlflow.entities import Metric, Param

    settings = {
        "model_name": model,
        "precision": paths.folder.name,
        "target": paths.target,
        **config.model_dump(mode="json", exclude_defaults=True, exclude={"fit", "precisions"}),
    }
    flat = pandas.json_normalize(settings).iloc[0]
    client.log_batch(run_id, params=[Param(_key(name), str(value)) for name, value in flat.items()])
    results, error = next((each for each in outcome.results if each.paths == paths), None), outcome.errors.get(model)
    if results is None:
        client.set_tag(run_id, "verdict", "failed" if error else "not verified")
        if error:
            client.set_tag(run_id, "cause", error)
            raise DeployFailed(error)
        return

    client.set_tag(run_id, "verdict", results.report.verdict)
    client.set_tag(run_id, "report_sha256", file_hash(paths.report))
    client.log_batch(run_id, metrics=[Metric(_key(name), value, 0, 0) for name, value in _figures(results).items()])
    for path in (paths.report, paths.manifest, ModelPaths(model).page):
        if path.exists():
            client.log_artifact(run_id, str(path))
    if results.report.failures:
        raise DeployFailed(results.report.failures[0])


def _figures(results: VariantResults) -> dict[str, float]:
    figures: dict[str, float] = {}
    for check in (each for each in results.report.checks if each.role not in (Role.REPEAT, Role.STAGES)):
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
    return re.sub(r"[^\w./ -]", "_", str(name))[:250]


class Tracker:
    """Holds one open run per variant, from the workflow's start to its end."""

    def __init__(self, deployment: Deployment, settings: Tracking) -> None:
        self._deployment = deployment
        self._runs = []
        for model, paths in deployment.variants():
            if deployment.currency(model).causes("gate", deployment.models[model].wildcards(paths.folder.name)):
                stack = ExitStack()
                self._runs.append(
                    (model, paths, stack, stack.enter_context(tracked_run(settings, f"{model}/{paths.folder.name}")))
                )
        # Snakemake calls no handler when it is interrupted.
        atexit.register(self._abandon)

    def finish(self, outcome: Outcome, is_complete: bool) -> None:
        """A variant with no report and no error of its own was cut short, unless the run is complete."""
        for model, paths, stack, (client, run_id) in self._runs:
            if is_complete or model in outcome.errors or any(each.paths == paths for each in outcome.results):
                with suppress(DeployFailed), stack:
                    log_variant(client, run_id, model, self._deployment.project.models[model], paths, outcome)

    def _abandon(self) -> None:
        for _, _, stack, _ in self._runs:
            with suppress(KeyboardInterrupt), stack:
                raise KeyboardInterrupt
