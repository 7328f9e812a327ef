"""The seeded split of a model's frames into parts that share none."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


@dataclass(frozen=True)
class Split:
    calibrate: Part
    verify: Part
    quantize: Part  # those that calibrate 8 bits as well, which needs more of them
    evaluate: Part
    reused: bool  # too few frames to keep verification apart from calibration


def split_frames(data: Data, project: Path, quantization_frames: int = 0, classes: Sequence[str] = ()) -> Split:
    """`quantization_frames` counts those that calibrate, and moves no frame of that part or of `verify`."""
    pool = open_source(data.all, project, classes) if data.all else []
    remaining = _shuffled(len(pool), data.seed)

    def draw(own: Source | None, most: int | None, leave: int = 0) -> Part:
        if own:
            frames = open_source(own, project, classes)
            return Part(frames, sorted(_shuffled(len(frames), data.seed)[:most]))
        taken = remaining[: len(remaining) - leave][:most]
        del remaining[: len(taken)]
        return Part(pool, sorted(taken))

    for_calibration = 0 if data.calibrate else min(data.calibration_frames, len(pool) // 2)
    verify = draw(data.verify, data.verification_frames, leave=for_calibration)
    calibrate = draw(data.calibrate, data.calibration_frames)
    more = max(quantization_frames - len(calibrate), 0)
    if data.calibrate:
        drawn = _shuffled(len(calibrate.source), data.seed)[len(calibrate) :][:more]
        quantize = Part(calibrate.source, sorted(drawn))
    else:
        quantize = draw(None, more, leave=0 if data.evaluate else -(-len(remaining) // 2))
    evaluate = draw(data.evaluate, None)
    reused = not calibrate or (data.calibrate is not None and data.calibrate == data.verify)
    return Split(calibrate or verify, verify, quantize, evaluate or verify, reused)


def _shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
