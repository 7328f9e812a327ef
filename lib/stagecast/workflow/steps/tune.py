"""Fitting a variant to its card: which stages run accelerated, and the kernels that it then needs."""

from pathlib import Path
from typing import NamedTuple, Self

from stagecast.errors import describe
from stagecast.runtime.records import GraphPlan, Manifest, Tuning
from stagecast.workflow.job import Job
from stagecast.workflow.manifest import Assembly
from stagecast.workflow.paths import Work
from stagecast.workflow.planned import PlannedModel, listed_frames
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards


class Tune(Step):
    assembly: Assembly

    class Inputs(NamedTuple):
        model: Path
        declarations: list[Path]
        graphs: list[Path]
        builds: list[Path]
        samples: Path

        @property
        def tunings(self) -> list[Path]:
            return []

    class Outputs(NamedTuple):
        record: Path  # the kernels and the frame to warm up on lie beside it

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        return cls(assembly=Assembly.of(model))

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        work = Work(job.model)
        target = self.assembly.machine.target
        job.expect_code(PlannedModel.read(inputs.model).code)
        paths = work.variant(job.wildcards["precision"], job.wildcards["target"])
        manifest = self.assembly.manifest(job, inputs, paths, work.weights)
        undecided = self._undecided(manifest, inputs.declarations)
        with job.gpu(target, alone=bool(undecided)):
            from stagecast.workflow.tuner import tune

            try:
                tuning = tune(paths, manifest, undecided, listed_frames(inputs.samples), outputs.record.parent)
            except Exception as error:  # verification is still to run, and says which stage is at fault
                tuning = Tuning(notes=[f"no kernels were kept, and `load` does not warm up: {describe(error)}"])
                job.record.again = "the pipeline did not run"
        tuning.write(outputs.record)

    def _undecided(self, manifest: Manifest, declarations: list[Path]) -> list[str]:
        """The stages that could run accelerated, and for which config does not say whether they do."""
        undecided = []
        for (stage, deployed), declaration in zip(manifest.graphs.items(), declarations, strict=True):
            has_choice = GraphPlan.read(declaration).has_accelerated and deployed.may_be_accelerated
            if has_choice and stage not in self.assembly.accelerated:
                undecided.append(stage)
        return undecided
