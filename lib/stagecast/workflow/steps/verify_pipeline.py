"""Measuring the whole pipeline against the model's forward pass."""

from pathlib import Path
from typing import NamedTuple, Self

from stagecast.model.config import Factory, Scenario
from stagecast.workflow.job import Job
from stagecast.workflow.manifest import Assembly
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards


class VerifyPipeline(Step):
    assembly: Assembly
    scenarios: list[Scenario] | None
    metric: Factory | None
    saved_predictions: str | None

    class Inputs(NamedTuple):
        model: Path
        graphs: list[Path]
        builds: list[Path]
        tunings: list[Path]
        samples: Path

    class Outputs(NamedTuple):
        checks: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        verification = model.config.verification
        return cls(
            assembly=Assembly.of(model),
            scenarios=verification.scenarios,
            metric=verification.metric,
            saved_predictions=verification.saved_predictions,
        )

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        with job.gpu(self.assembly.machine.target):
            from stagecast.verify.pipeline_checks import PipelineVerifier
            from stagecast.workflow.rebuilding import planned_pipelines, recorded_samples

            pipelines, task, names = planned_pipelines(job, self.assembly, inputs)
            verifier = PipelineVerifier(pipelines, recorded_samples(inputs.samples), names, task, self.metric)
            measured = verifier.measure(self.scenarios)
            if self.saved_predictions:
                with job.watcher.watching("saved"):
                    measured.checks.append(verifier.check_import(Path(self.saved_predictions).expanduser()))
                job.record.dependencies.append(job.watcher.dependencies("saved"))
        job.keep_measurements(measured, outputs.checks)
