"""Finding a model's stages, and recording what each is given."""

from pathlib import Path
from typing import NamedTuple, Self

from stagecast.model.config import AUTO, StageOptions
from stagecast.workflow.job import Job
from stagecast.workflow.settings import PlanSettings
from stagecast.workflow.step import ConfiguredModel, Wildcards

# The options of a stage that change its declaration. A change to any other needs no new plan.
_DECLARING = {"dynamic_axes", "half_borders", "channels_last"}


class Plan(PlanSettings):
    """The code, the checkpoint and the frames are no inputs: the watcher finds what is read."""

    is_stored = False

    class Inputs(NamedTuple):
        pass

    class Outputs(NamedTuple):
        plan: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        config = model.config
        overrides = {
            name: each.model_dump(include=_DECLARING, exclude_defaults=True) for name, each in config.stages.items()
        }
        return cls(
            model=config.model,
            checkpoint=config.checkpoint,
            data=config.data,
            task=config.task,
            metric=config.verification.metric,
            quantization_frames=config.quantization_frames(),
            stages={name: StageOptions(**given) for name, given in overrides.items() if given},
            graphs=None if config.graphs == AUTO else list(config.graphs),
            profiled=sorted(name for name, each in config.stages.items() if each.input_shapes),
            onnx=config.onnx,
        )

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        from stagecast.workflow.planner import Planner

        Planner(job, self).plan().write(outputs.plan)
