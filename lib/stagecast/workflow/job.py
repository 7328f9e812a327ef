"""What every step has around it: settings, the store, a log, a receipt, and readable errors."""

from __future__ import annotations

import json
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from stagecast.errors import StagecastError, describe
from stagecast.hashing import file_hash, recall_hashes
from stagecast.model.dependencies import Dependencies
from stagecast.runtime.backends.target import Target
from stagecast.runtime.paths import HASH_MEMO, ModelPaths, VariantPaths
from stagecast.runtime.records import Plan
from stagecast.workflow.gpu_lock import own_gpu
from stagecast.workflow.receipts import Receipt
from stagecast.workflow.site import ERROR_MARK, SITE_KEY, Site
from stagecast.workflow.store import Store

PROJECT = Path()


@dataclass
class Job:
    step: str
    wildcards: dict[str, str]
    settings: dict[str, Any]  # all of config, and of the world, that the step's result depends on
    site: Site
    written: list[Path] = field(default_factory=list)
    dependencies: list[Dependencies] = field(default_factory=list)
    reused: bool = False
    retry: bool = False

    @property
    def model(self) -> str:
        return self.wildcards["model"]

    @property
    def stage(self) -> str:
        return self.wildcards["stage"]

    @property
    def paths(self) -> ModelPaths:
        return ModelPaths(self.model)

    @property
    def variant(self) -> VariantPaths:
        return VariantPaths.of(self.model, self.wildcards["precision"], self.wildcards.get("target", ""))

    @property
    def target(self) -> Target:
        return Target(**self.settings["target"])

    @cached_property
    def plan(self) -> Plan:
        return Plan.read(self.paths.plan)

    @property
    def plugin_libraries(self) -> list[Path]:
        return [Path(path) for path in self.settings["plugin_libraries"]]

    @property
    def store(self) -> Store:
        return Store(Path(self.site.store).expanduser())

    def gpu(self, alone: bool = False) -> AbstractContextManager[None]:
        return own_gpu([] if self.target.is_portable else self.site.cards, self.site.jobs_per_gpu, alone)

    def cached(self, inputs: Any, destination: Path, write: Callable[[Path], bool]) -> None:
        """Fill `destination` from the store, or by `write`. `inputs` are hashes of what the step reads.

        `write` returns false for a result that records a failure, which the next run then tries again.
        """
        key = [self.wildcards.get("stage"), self.settings, inputs]

        def attempt(folder: Path) -> bool:
            self.retry = not write(folder)
            return not self.retry

        restored = self.store.restore(self.step, key, destination)
        self.reused = restored is not None
        self.written += restored or self.store.produce(self.step, key, destination, attempt)


def run(snakemake: Any, step: Callable[[Job], None]) -> None:
    """The whole of a workflow script."""
    started, log = time.monotonic(), Path(snakemake.log[0])
    recall_hashes(HASH_MEMO)
    job = Job(
        step=step.__name__,
        wildcards=dict(snakemake.wildcards.items()),
        settings=json.loads(snakemake.params.settings),
        site=Site(**snakemake.config[SITE_KEY]),
    )
    receipt = job.paths.receipts / f"{log.stem}.json"
    try:
        receipt.unlink(missing_ok=True)
        step(job)
        files = {str(path): file_hash(path) for path in _files([*map(Path, snakemake.output), *job.written])}
        Receipt(
            step=job.step,
            wildcards=job.wildcards,
            settings=job.settings,
            files=files,
            dependencies=job.dependencies,
            reused=job.reused,
            retry=job.retry,
        ).write(receipt)
    except Exception as error:
        message = f"{ERROR_MARK}{'/'.join(job.wildcards.values())}, {job.step}: {_explain(error)}"
        print(message, file=sys.stderr)
        log.write_text(f"{traceback.format_exc()}\n{message}\n", encoding="utf-8")
        sys.exit(1)
    log.write_text(f"{'reused from the store' if job.reused else 'done'} in {time.monotonic() - started:.1f} s\n")


def _explain(error: Exception) -> str:
    if isinstance(error, StagecastError):
        return describe(error)
    if isinstance(error, OSError) and error.errno in (28, 122):  # ENOSPC, EDQUOT
        return "the disk is full. Free some space (`stagecast prune --days 0` empties the store) and run again."
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        each
        for each in frames
        if Path(each.filename).is_relative_to(Path.cwd()) and "site-packages" not in each.filename
    ]
    place = (own or frames)[-1]
    return f"{describe(error)} (at {place.filename}:{place.lineno})"


def _files(paths: Iterable[Path]) -> list[Path]:
    nested = [sorted(path.rglob("[!.]*")) if path.is_dir() else [path] for path in paths]
    return [path for group in nested for path in group if path.is_file()]
