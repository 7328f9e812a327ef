"""The metric over a whole set of frames, on every backend that the machine runs."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from stagecast.errors import DataError
from stagecast.model.config import Data, Factory
from stagecast.runtime.records import Search
from stagecast.workflow.job import Job
from stagecast.workflow.manifest import Assembly
from stagecast.workflow.paths import PROJECT
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards


class MeasureMetric(Step):
    assembly: Assembly
    data: Data
    metric: Factory | None
    quantization_frames: int

    class Inputs(NamedTuple):
        model: Path
        graphs: list[Path]
        builds: list[Path]
        tunings: list[Path]
        choices: list[Path]  # only for `auto`, whose search has used some of the frames

    class Outputs(NamedTuple):
        checks: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        config = model.config
        return cls(
            assembly=Assembly.of(model),
            data=config.data,
            metric=config.verification.metric,
            quantization_frames=config.quantization_frames(),
        )

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        with job.gpu(self.assembly.machine.target):
            from stagecast.model.split import split_frames
            from stagecast.verify.evaluation import evaluate
            from stagecast.workflow.rebuilding import planned_pipelines

            pipelines, task, names = planned_pipelines(job, self.assembly, inputs)
            with job.watcher.watching("data"):
                part = split_frames(self.data, PROJECT, self.quantization_frames, task.classes).evaluate
            searched = {index for path in inputs.choices for index in Search.read(path).frames_used}

            def read(index: int) -> Any:
                with job.watcher.watching("data"):
                    return part.source[index]

            if not getattr(part.source, "matches_any", True):
                raise DataError(f"data: no label is named as one of the model's classes, {', '.join(task.classes)}.")
            indices = [index for index in part.indices if index not in searched]
            starts = {run[0] for run in part.runs()} if self.data.sequence else ()
            evaluate(pipelines, read, indices, names, task, self.metric, starts).write(outputs.checks)
        job.watcher.include_modules("data", self.data.modules())
        job.depend_on("data")
