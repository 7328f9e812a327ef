"""The precision `auto`: which layers of which stages are quantized, and to what."""

from pathlib import Path
from typing import NamedTuple, Self

from stagecast.model.config import AUTO
from stagecast.runtime.records import Plan
from stagecast.workflow.job import Job
from stagecast.workflow.settings import SearchSettings, TrialSettings
from stagecast.workflow.step import ConfiguredModel, Wildcards


class Search(SearchSettings):
    class Inputs(NamedTuple):
        plan: Path
        model: Path
        samples: Path
        onnx: list[Path]  # this and the rest: one for each graph
        records: list[Path]
        calibration: list[Path]
        quantization: list[Path]

    class Outputs(NamedTuple):
        choices: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        config = model.config
        return cls(
            machine=model.machine,
            data=config.data,
            verification=config.verification,
            quantization=config.quantization,
            stages={name: TrialSettings.of(model, AUTO, name) for name in config.stages},
            other_stages=TrialSettings.of(model, AUTO, ""),
        )

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        with job.gpu(self.machine.target, alone=True):
            from stagecast.workflow.searcher import Searcher
            from stagecast.workflow.shipping import GraphShipper
            from stagecast.workflow.trials import Trials

            plan = Plan.read(inputs.plan)
            frame_lists = zip(inputs.calibration, inputs.quantization, strict=True)
            shippers = {}
            for stage, onnx, frames in zip(plan.graphs, inputs.onnx, frame_lists, strict=True):
                shippers[stage] = GraphShipper(job.model, onnx, plan.graphs[stage], frames, self.stage(stage).precision)
            trials = Trials(job, plan, inputs.model, inputs.samples, shippers, self.verification)
            Searcher(job, self, shippers, trials).run().write(outputs.choices)
        job.watcher.include_modules("data", self.data.modules())
        job.depend_on("data")
