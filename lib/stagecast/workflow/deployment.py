"""The Snakefile's view of a project: what to build, and each rule's inputs, settings and resources."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stagecast.atomic import copy_file
from stagecast.errors import ConfigError, StagecastError
from stagecast.hashing import canonical_json, file_hash, recall_hashes, remember_hashes
from stagecast.model.project import config_file, read_project
from stagecast.runtime.backends.gpus import visible_gpus
from stagecast.runtime.paths import HASH_MEMO, ModelPaths, VariantPaths
from stagecast.runtime.records import Plan
from stagecast.workflow.settings import StepSettings
from stagecast.workflow.site import SITE_KEY, Site
from stagecast.workflow.staleness import discard, find_stale
from stagecast.workflow.validation import check_against_plan

Wildcards = Any


@contextmanager
def plain_errors() -> Iterator[None]:
    """Snakemake would bury the message under a traceback of the Snakefile."""
    try:
        yield
    except StagecastError as error:
        from snakemake.exceptions import WorkflowError

        raise WorkflowError(str(error)) from None


class Deployment:
    def __init__(self, config: dict[str, Any], is_cluster_job: bool = False) -> None:
        """`config` is Snakemake's; the site is added to it for the scripts."""
        self.started = time.time()
        recall_hashes(HASH_MEMO)
        self.project = read_project(Path(), {key: value for key, value in config.items() if key != SITE_KEY})
        self.steps = {}
        for name, model in self.project.models.items():
            try:
                self.steps[name] = StepSettings(name, model, self.project.settings.bundle_partial)
            except StagecastError as error:
                raise type(error)(f"{config_file(name)}: {error}") from None
        if self.project.settings.mlflow and not find_spec("mlflow"):
            raise ConfigError("mlflow: it is configured but not installed. Install stagecast's `mlflow` extra.")
        uses_gpu = any(not steps.target.is_portable for steps in self.steps.values())
        cards = _local_cards() if uses_gpu and not is_cluster_job else []
        self.site = Site(self.project.settings.store, cards, self.project.settings.jobs_per_gpu)
        config[SITE_KEY] = asdict(self.site)
        self._plans: dict[str, tuple[int, Plan]] = {}

    def discard_stale(self) -> None:
        for name, steps in self.steps.items():
            for stale in find_stale(name, steps.target.name):
                if stale.is_damage:
                    print(f"stagecast: {stale.reason}, and will be made again.", file=sys.stderr)
                discard(stale)
            self._restore_latest_reports(name)
            steps.plan()  # hashes the checkpoint, so that the memo has it
        remember_hashes(HASH_MEMO)

    def _restore_latest_reports(self, model: str) -> None:
        """The copy is no rule's output, since its path has no target; so a change of target is seen here."""
        for precision in self.steps[model].config.precisions:
            variant = VariantPaths.of(model, precision, self.steps[model].target.name)
            if variant.report.exists() and file_hash(variant.report) != file_hash(variant.latest_report):
                copy_file(variant.report, variant.latest_report)

    def variants(self) -> list[tuple[str, VariantPaths]]:
        return [
            (name, VariantPaths.of(name, precision, steps.target.name))
            for name, steps in self.steps.items()
            for precision in steps.config.precisions
        ]

    def graphs(self, model: str) -> list[str]:
        """The names of a planned model's graphs."""
        path = ModelPaths(model).plan
        written = path.stat().st_mtime_ns
        if model not in self._plans or self._plans[model][0] != written:
            plan = Plan.read(path)
            with plain_errors():
                check_against_plan(model, self.project.models[model], plan)
            self._plans[model] = (written, plan)
        return list(self._plans[model][1].graphs)

    def settings(self, step: str) -> Callable[[Wildcards], str]:
        """A rule's `params`. Snakemake overlooks changes in most types, but never in a string."""

        def for_job(wildcards: Wildcards) -> str:
            return canonical_json(self.steps[wildcards.model].of(step, dict(wildcards.items())))

        return for_job

    def require_named_gpus(self) -> None:
        for name, model in self.project.models.items():
            if not model.tensorrt.gpu:
                raise ConfigError(
                    f"{config_file(name)}: tensorrt.gpu: on a cluster, name the nodes' card as nvidia-smi does, "
                    "or `portable`. The host that submits the jobs may have another GPU, or none."
                )

    def gpus(self, wildcards: Wildcards) -> int:
        return int(not self.steps[wildcards.model].target.is_portable)

    @property
    def local_gpu_slots(self) -> int:
        return max(len(self.site.cards), 1) * self.site.jobs_per_gpu


def _local_cards() -> list[str]:
    """The cards of the first one's kind, which is the one that the target names."""
    gpus = visible_gpus()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else [str(index) for index in range(len(gpus))]
    return [name.strip() for name, gpu in zip(names, gpus, strict=False) if gpu.name == gpus[0].name]
