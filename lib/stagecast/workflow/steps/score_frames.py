"""One shard of the evaluation set, scored on the GPU if there is one."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from stagecast.errors import DataError
from stagecast.model.config import Data, Factory
from stagecast.runtime.records import Search
from stagecast.workflow.job import Job
from stagecast.workflow.manifest import Assembly
from stagecast.workflow.paths import PROJECT
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards


class ScoreFrames(Step):
    assembly: Assembly
    data: Data
    metric: Factory | None
    quantization_frames: int
    shard: int  # from 1
    shards: int

    class Inputs(NamedTuple):
        model: Path
        graphs: list[Path]
        builds: list[Path]
        tunings: list[Path]
        choices: list[Path]  # only for `auto`, whose search has used some of the frames

    class Outputs(NamedTuple):
        scores: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        config = model.config
        shard, shards = map(int, wildcards["shard"].split("of"))
        return cls(
            assembly=Assembly.of(model),
            data=config.data,
            metric=config.verification.metric,
            quantization_frames=config.quantization_frames(),
            shard=shard,
            shards=shards,
        )

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        with job.gpu(self.assembly.machine.target):
            import cloudpickle

            from stagecast.model.split import split_frames
            from stagecast.verify.evaluation import score_frames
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
            # A run is a stretch of consecutive frames. A model's state passes along it, so no shard begins inside one.
            single_frames = [[index] for index in part.indices if index not in searched]
            runs = part.runs() if self.data.sequence else single_frames
            first = len(runs) * (self.shard - 1) // self.shards
            end = len(runs) * self.shard // self.shards
            runs = runs[first:end]
            indices = [index for run in runs for index in run]
            starts = {run[0] for run in runs} if self.data.sequence else ()
            scores = score_frames(pipelines, read, indices, names, task, self.metric, starts)
            outputs.scores.write_bytes(cloudpickle.dumps(scores))
        job.watcher.include_modules("data", self.data.modules())
        job.depend_on("data")
