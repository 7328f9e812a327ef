"""Writing down a model's frames, and what each of its graphs is given in them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from stagecast.hashing import file_hash
from stagecast.model.checkpoints import save_tensors
from stagecast.model.frames import has_origins, origin_of
from stagecast.model.samples import Sample, load_sample, sample_file, save_sample
from stagecast.model.split import Part, Split
from stagecast.model.stages import Stage, graph_stages
from stagecast.runtime.recorder import Recorder
from stagecast.workflow.job import Job
from stagecast.workflow.paths import Work
from stagecast.workflow.planned import FrameList, listed_frames

CALIBRATE, VERIFY, QUANTIZE = "calibrate", "verify", "quantize"
PARTS = (CALIBRATE, VERIFY, QUANTIZE)
# Each stage is checked on this many of the verification frames; the whole pipeline, on all of them.
STAGE_FRAMES = 4


class Recording:
    """Making one saves the samples in the work folder, so that the data source is read only once."""

    def __init__(self, job: Job, split: Split, is_sequence: bool) -> None:
        self.split = split
        self._job = job
        self._is_sequence = is_sequence
        self._work = Work(job.model)
        for part in PARTS:
            files = []
            for number, sample in enumerate(self._part(part)):
                files += save_sample(self._file(part, None, number), sample)
            self._list(part, None, files, self._part(part).indices, _origins(self._part(part)))

    def samples(self, *parts: str) -> Iterator[Sample]:
        """Read back one at a time, so that memory does not grow with their number."""
        files = (file for part in parts for file in listed_frames(self._work.frames(part)))
        return (load_sample(file, has_labels=False) for file in files)

    def starts(self, part: str) -> set[int]:
        """The places at which a sequence begins."""
        return {run[0] for run in self._part(part).runs()} if self._is_sequence else set()

    def record_inputs(self, model: torch.nn.Module, stages: Sequence[Stage]) -> Recorder:
        """Run the stages on the samples, and save each graph's inputs. The recorder has the shapes that it saw."""
        graphs = [graph.name for graph in graph_stages(stages)]
        recorder = Recorder(model, stages, self._job.model, self._is_sequence)
        self._record_part(recorder, CALIBRATE, graphs)
        self._record_part(recorder, VERIFY, graphs)
        # The shapes of the further frames for 8 bits are not kept, so that adding a precision changes no profile.
        discarded = Recorder(model, stages, self._job.model, self._is_sequence)
        self._record_part(discarded, QUANTIZE, graphs)
        return recorder

    def _record_part(self, recorder: Recorder, part: str, graphs: Sequence[str]) -> None:
        files: dict[str, list[Path]] = defaultdict(list)
        places: dict[str, list[int]] = defaultdict(list)
        starts = self.starts(part)
        for place, sample in zip(self._part(part).indices, self.samples(part), strict=True):
            if place in starts:
                recorder.pipeline.reset()
            with self._job.watcher.watching("code"):
                recorded = recorder.record(sample)
            for stage, calls in recorded.items():
                if part == VERIFY and len(set(places[stage])) == STAGE_FRAMES:
                    continue
                for tensors in calls:
                    file = self._file(part, stage, len(files[stage]))
                    save_tensors(file, tensors)
                    files[stage].append(file)
                    places[stage].append(place)
        recorder.pipeline.reset()
        for stage in graphs:
            self._list(part, stage, files[stage], places[stage], {})

    def _part(self, name: str) -> Part:
        return getattr(self.split, name)

    def _file(self, part: str, stage: str | None, number: int) -> Path:
        return sample_file(self._work.frames(part, stage).parent, number)

    def _list(
        self, part: str, stage: str | None, files: Sequence[Path], places: list[int], origins: dict[int, str]
    ) -> None:
        hashes = {file.name: file_hash(file) for file in files}
        path = self._work.frames(part, stage)
        FrameList(files=hashes, places=places, origins=origins, also_verify=self.split.reused).write(path)
        self._job.written += [*files, path]


def _origins(part: Part) -> dict[int, str]:
    """Where each frame was read from. The project's folder is left off, so that a moved project stays current."""
    places = part.indices if has_origins(part.source) else []
    return {place: origin_of(part.source, place).removeprefix(f"{Path.cwd()}/") for place in places}
