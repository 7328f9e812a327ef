"""What planning hands to the steps, in small files, so that each step's key covers no more than it reads."""

from pathlib import Path

from stagecast.model.config import Factory, StageOptions
from stagecast.model.dependencies import Dependencies
from stagecast.model.found import FoundGraph
from stagecast.runtime.records import GraphPlan, Record


class FrameList(Record):
    """Recorded frames, which lie beside this file."""

    files: dict[str, str]  # names to hashes
    places: list[int]  # for each file, the index of its frame in the data source
    origins: dict[int, str] = {}  # of samples: by place, the file or the message that a frame was read from
    also_verify: bool = False  # there were too few frames to keep calibration and verification apart

    def name_of(self, place: int) -> str:
        return f"frame {place} ({self.origins[place]})" if place in self.origins else f"frame {place}"


def listed_frames(frame_list: Path) -> list[Path]:
    names = FrameList.read(frame_list).files
    return [frame_list.parent / name for name in names if name.endswith(".safetensors")]


class PlannedModule(Record):
    """How to build one stage's module again, and hashes that change when the module does."""

    factory: Factory
    code: Dependencies
    weights: str  # of the stage alone
    program: str  # the operators that it ran, whatever its weights
    computed: str  # its outputs. They show a dependency that the watcher missed


class PlannedModel(Record):
    """The same for the whole model."""

    factory: Factory
    stage_options: dict[str, StageOptions]
    task: Factory
    predictions: list[str]
    code: Dependencies
    weights: str
    computed: str
    found: dict[str, FoundGraph]
    only_graph: GraphPlan | None
    is_sequence: bool
