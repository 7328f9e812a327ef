"""The metric over the whole evaluation set, from the scores of its shards."""

import pickle
from pathlib import Path
from typing import NamedTuple, Self

from stagecast.model import import_paths
from stagecast.model.config import Factory
from stagecast.workflow.job import Job
from stagecast.workflow.paths import PROJECT
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards
from stagecast.workflow.watcher import ANYWHERE


class MeasureMetric(Step):
    metric: Factory | None

    class Inputs(NamedTuple):
        model: Path
        scores: list[Path]

    class Outputs(NamedTuple):
        checks: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        return cls(metric=model.config.verification.metric)

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        from stagecast.verify.evaluation import merge_scores
        from stagecast.workflow.planned import PlannedModel

        # The scores are objects of the task's metric, whose code may lie in the project.
        for factory in filter(None, [PlannedModel.read(inputs.model).task, self.metric]):
            import_paths.resolve(factory.target, PROJECT)
            job.watcher.include_modules(ANYWHERE, [factory.module])
        merge_scores([pickle.loads(path.read_bytes()) for path in inputs.scores]).write(outputs.checks)
