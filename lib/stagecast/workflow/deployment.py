"""The Snakefile's view of a project: what to build, and each rule's inputs, settings and resources."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from stagecast.errors import ArtifactError, ConfigError, StagecastError
from stagecast.hashing import file_hash, recall_hashes
from stagecast.model.project import config_file, read_project
from stagecast.runtime.backends.gpus import visible_gpus
from stagecast.runtime.paths import INDEX_PAGE, RESULTS, SUMMARY, VariantPaths
from stagecast.runtime.records import Plan
from stagecast.workflow.currency import Currency
from stagecast.workflow.job_record import read_records
from stagecast.workflow.ledger import Ledger
from stagecast.workflow.paths import HASH_MEMO, PROJECT, Work, job_name
from stagecast.workflow.request import SITE_KEY
from stagecast.workflow.step import ConfiguredModel
from stagecast.workflow.validation import check_against_plan

CLUSTER_EVALUATION_JOBS = 8


@contextmanager
def plain_errors() -> Iterator[None]:
    """Snakemake would bury the message under a traceback of the Snakefile."""
    try:
        yield
    except StagecastError as error:
        from snakemake.exceptions import WorkflowError

        raise WorkflowError(str(error)) from None


class Deployment:
    """The selected models of the project in the current folder.

    Args:
        config: Snakemake's `config`. What jobs must know of this machine is added to it, under `SITE_KEY`.
        is_cluster_job: Whether this process runs one job on a node, where the scheduler has chosen the card.

    Raises:
        ConfigError: The project's config is not valid, or asks for something that is not installed.
    """

    def __init__(self, config: dict[str, Any], is_cluster_job: bool = False) -> None:
        recall_hashes(HASH_MEMO)
        self.project = read_project(PROJECT, {key: value for key, value in config.items() if key != SITE_KEY})
        settings = self.project.settings
        self.models = {name: ConfiguredModel(name, each, settings) for name, each in self.project.models.items()}
        uses_gpu = False
        for name, model in self.models.items():
            try:
                uses_gpu |= not model.target.is_portable
            except StagecastError as error:
                raise type(error)(f"{config_file(name)}: {error}") from None
        if settings.mlflow and not find_spec("mlflow"):
            raise ConfigError("mlflow: it is configured but not installed. Install stagecast's `mlflow` extra.")
        cards = _local_cards() if uses_gpu and not is_cluster_job else []
        self.local_gpu_slots = max(len(cards), 1) * settings.jobs_per_gpu
        config[SITE_KEY] = {
            "store": settings.store,
            "cards": cards,
            "jobs_per_gpu": settings.jobs_per_gpu,
            "models": len(self.models),
        }
        self._earlier_attempts: dict[str, set[str]] = {}
        # By model and the hash of a file that planning writes, so that a new plan is noticed.
        self._currencies: dict[tuple[str, str], Currency] = {}
        self._plans: dict[tuple[str, str], Plan] = {}

    def variants(self) -> list[tuple[str, VariantPaths]]:
        return [(name, model.variant(each)) for name, model in self.models.items() for each in model.config.precisions]

    def currency(self, model: str, afresh: bool = False) -> Currency:
        """Which of the model's jobs are current.

        The answer is kept until the model is planned again, or `afresh` is set. After planning, the jobs whose
        inputs came out the same count as current, and are not redone.
        """
        key = (model, file_hash(Work(model).job_record("plan")))
        if model not in self._earlier_attempts:
            self._earlier_attempts[model] = {record.attempt for record in read_records(model).values()}
        if afresh or key not in self._currencies:
            self._currencies[key] = Currency(self.models[model], self._earlier_attempts[model])
        return self._currencies[key]

    def graphs(self, model: str) -> list[str]:
        """The names of a planned model's graphs. It stops the run if config does not fit the plan."""
        path = Work(model).plan
        key = (model, file_hash(path))
        if key not in self._plans:
            plan = Plan.read(path)
            with plain_errors():
                check_against_plan(model, self.project.models[model], plan)
            self._plans[key] = plan
        return list(self._plans[key].graphs)

    def has_new_code(self) -> bool:
        """Whether some model was never planned, or its code has changed since. A guess, on which only speed depends."""
        try:
            return any(Plan.read(Work(model).plan).code.changes(PROJECT) for model in self.models)
        except ArtifactError:
            return True

    def settings(self, step: str) -> Callable[[Any], str]:
        """For a rule's `params`: a function from a job's wildcards to the settings of the step so named, as JSON."""
        return lambda wildcards: json.dumps(self.models[wildcards.model].settings(step, dict(wildcards.items())))

    def require_named_gpus(self) -> None:
        for name, model in self.project.models.items():
            if not model.tensorrt.gpu:
                raise ConfigError(
                    f"{config_file(name)}: tensorrt.gpu: on a cluster, name the nodes' card as nvidia-smi does, "
                    "or `portable`. The host that submits the jobs may have another GPU, or none."
                )

    def gpus(self, wildcards: Any) -> int:
        return int(not self.models[wildcards.model].target.is_portable)

    def gpu_model(self, wildcards: Any) -> str | None:
        """Slurm would hand a card to any job that names one."""
        return self.project.models[wildcards.model].tensorrt.slurm_gpu_model if self.gpus(wildcards) else None

    def evaluation_shards(self, wildcards: Any, on_cluster: bool) -> list[str]:
        """Names such as 3of8. An evaluation that is current keeps its shards, since their number changes no figure."""
        currency = self.currency(wildcards.model)
        names = dict(wildcards.items())
        count = self.project.settings.evaluation_jobs or (CLUSTER_EVALUATION_JOBS if on_cluster else 1)
        if not currency.causes("measure_metric", names):
            inputs = currency.records[job_name("measure_metric", names)].inputs
            count = len(inputs.keys() - {str(Work(wildcards.model).whole_model)})
        return [f"{number}of{count}" for number in range(1, count + 1)]


def is_overview_whole() -> bool:
    """Whether the index page and the summary are there as stagecast wrote them."""
    ledger = Ledger(RESULTS)
    return all(path.exists() and ledger.may_replace(path) for path in (INDEX_PAGE, SUMMARY))


def _local_cards() -> list[str]:
    """The cards of the first one's kind, which is the one that the target names."""
    gpus = visible_gpus()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else [str(index) for index in range(len(gpus))]
    return [name.strip() for name, gpu in zip(names, gpus, strict=False) if gpu.name == gpus[0].name]
