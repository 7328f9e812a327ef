"""Splitting a model's frames into parts that do not overlap. The same seed gives the same split."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from stagecast.errors import DataError
from stagecast.model.config import Data, Source
from stagecast.model.samples import Sample, open_source


@dataclass(frozen=True)
class Part:
    """Some frames of a source, read one at a time."""

    source: Sequence[Any]
    indices: list[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Sample]:
        return (self.source[index] for index in self.indices)

    def runs(self) -> list[list[int]]:
        """Its indices, cut wherever a frame is not the next of the same scene. A model's state starts anew there."""
        following = {first: second for scene in _frames_by_scene(self.source) for first, second in pairwise(scene)}
        runs: list[list[int]] = []
        for index in self.indices:
            if not runs or following.get(runs[-1][-1]) != index:
                runs.append([])
            runs[-1].append(index)
        return runs


@dataclass(frozen=True)
class Split:
    calibrate: Part
    verify: Part
    quantize: Part  # further calibration frames, since 8 bits need more than half precision does
    evaluate: Part
    reused: bool  # too few frames to keep verification apart from calibration


def split_frames(data: Data, project: Path, quantization_frames: int = 0, classes: Sequence[str] = ()) -> Split:
    """Give each part its frames, from a source of its own or else from the shared one.

    `quantization_frames` is the size of `calibrate` and `quantize` together. It changes neither `calibrate` nor
    `verify`, so adding an 8-bit precision leaves the other variants current.
    """

    def pool_of(source: Source | None) -> _Pool:
        frames = open_source(source, project, classes) if source else []
        return _Scenes(frames, data.seed) if data.sequence else _Pool(frames, data.seed)

    shared = pool_of(data.all)
    # Verification chooses first, but leaves calibration its frames, up to half of all.
    for_calibration = 0 if data.calibrate else min(data.calibration_frames, len(shared) // 2)
    if data.verify:
        verify = pool_of(data.verify).take_run(data.verification_frames)
    else:
        verify = shared.take_run(min(data.verification_frames, len(shared) - for_calibration))
    calibrating = pool_of(data.calibrate) if data.calibrate else shared
    calibrate = calibrating.take_run(data.calibration_frames)
    more = max(quantization_frames - len(calibrate), 0)
    if not data.calibrate and not data.evaluate:  # evaluation keeps at least half of what is left
        more = min(more, len(shared) // 2)
    quantize = calibrating.take(more)
    evaluating = pool_of(data.evaluate) if data.evaluate else shared
    evaluate = evaluating.take(len(evaluating))
    reused = not calibrate or (data.calibrate is not None and data.calibrate == data.verify)
    return Split(calibrate or verify, verify, quantize, evaluate or verify, reused)


class _Pool:
    """The frames of a source that no part has yet, in a seeded order."""

    def __init__(self, source: Sequence[Any], seed: int) -> None:
        self._source = source
        self._left = self._order(random.Random(seed))

    def __len__(self) -> int:
        return len(self._left)

    def take(self, most: int) -> Part:
        taken, self._left = self._left[:most], self._left[most:]
        return Part(self._source, sorted(taken))

    def take_run(self, most: int) -> Part:
        """As `take`. For a sequence, the frames are consecutive ones of one scene."""
        return self.take(most)

    def _order(self, generator: random.Random) -> list[int]:
        return generator.sample(range(len(self._source)), len(self._source))


class _Scenes(_Pool):
    """The scenes are shuffled, and the frames of each stay in order."""

    def take(self, most: int) -> Part:
        taken, self._left = self._left[:most], self._left[most:]
        return Part(self._source, taken)

    def take_run(self, most: int) -> Part:
        """From the first scene that has as many left, or else from the one that has most."""
        runs = Part(self._source, self._left).runs()
        chosen = max(runs, key=lambda run: min(len(run), most), default=[])[:most]
        taken = set(chosen)
        self._left = [index for index in self._left if index not in taken]
        return Part(self._source, chosen)

    def _order(self, generator: random.Random) -> list[int]:
        scenes = _frames_by_scene(self._source)
        return [index for scene in generator.sample(scenes, len(scenes)) for index in scene]


def _frames_by_scene(source: Sequence[Any]) -> list[list[int]]:
    """A source without `scenes` is one scene."""
    names = getattr(source, "scenes", [None] * len(source))
    if not isinstance(names, Sized) or len(names) != len(source):
        raise DataError(
            f"data.sequence: the source's `scenes` must name the scene of each of its {len(source)} frames."
        )
    scenes = defaultdict(list)
    for index, name in enumerate(np.asarray(names).tolist()):
        scenes[name].append(index)
    return list(scenes.values())
