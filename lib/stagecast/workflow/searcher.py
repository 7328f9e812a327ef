"""The search behind `auto`: choose each stage's format, rank its layers, and try mixes against the gates."""

import random
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from stagecast.errors import BackendError
from stagecast.graph.quantization.formats import FORMATS
from stagecast.graph.quantization.search import fastest_mix, retreat
from stagecast.model.config import AUTO
from stagecast.model.split import Part, split_frames
from stagecast.model.stages import Backend
from stagecast.runtime.records import Choice, Search
from stagecast.verify.gates import SUGGESTED_MARGIN
from stagecast.workflow.engine_speed import speed_note, trial_engine_ms
from stagecast.workflow.job import Job
from stagecast.workflow.paths import PROJECT
from stagecast.workflow.settings import SearchSettings
from stagecast.workflow.shipping import GraphShipper
from stagecast.workflow.trials import Trials

Layer = tuple[str, str]  # a stage, and a layer's name in it
HALF = "fp16"
# Timings of one engine differ by about this much between builds.
LEAST_GAIN = 0.03


class Searcher:
    def __init__(self, job: Job, settings: SearchSettings, shippers: dict[str, GraphShipper], trials: Trials) -> None:
        self._job, self._settings, self._shippers, self._trials = job, settings, shippers, trials
        self._formats = {stage: settings.stage(stage).precision.name for stage in shippers}
        self._open = [stage for stage, name in self._formats.items() if name == AUTO]
        self._notes: dict[str, list[str]] = {stage: [] for stage in self._formats}
        self._half_ms: dict[str, float] = {}
        self._left_out: dict[Layer, str] = {}

    def run(self) -> Search:
        gain: dict[Layer, float] = {}
        for stage in self._open:
            gain |= self._choose_format(stage)
        searching, confirming, used = self._frames()
        trials = self._trials
        harm = {layer: trials.harm(self._choices([layer])) for layer in gain}

        def holds(frames: Part, room: float, mix: Sequence[Layer]) -> bool:
            strain = trials.strain(self._choices(mix), frames)
            print(f"{self._job.model}: {len(mix)} of {len(gain)} layers use {strain:.0%} of a gate", file=sys.stderr)
            return strain * room <= 1

        found = fastest_mix(harm, gain, partial(holds, searching, SUGGESTED_MARGIN))
        mix = retreat(found, harm, partial(holds, confirming, 1)) if confirming else found
        for layer in gain.keys() - set(mix):
            self._left_out[layer] = f"auto: a gate fails with it; alone, it moves the outputs by {harm[layer]:.2%}"
        mix = [layer for stage in self._open for layer in self._unless_slower(stage, mix, len(gain))]
        confirmed = f"confirmed on {len(confirming)} others" if confirming else "confirmed by verification alone"
        for stage in self._open:
            count, total = (sum(each == stage for each, _ in layers) for layers in (mix, gain))
            if total:
                self._notes[stage].append(
                    f"auto quantized {count} of {total} layers to {self._formats[stage]}: searched on "
                    f"{len(searching)} frames, {confirmed}"
                )
        return Search(stages=self._choices(mix), frames_used=used if gain else [])

    def _frames(self) -> tuple[Part, Part, list[int]]:
        """To search on, to confirm on, and their places in the evaluation set, which gives up to half of its own.

        Verification's frames stay out, so that the verdict is on frames that no choice has seen.
        """
        data, options = self._settings.data, self._settings.quantization
        with self._job.watcher.watching("data"):
            split = split_frames(data, PROJECT, options.frames, self._trials.task.classes)
        is_shared = split.evaluate is split.verify or (data.evaluate and data.evaluate == data.verify)
        spare = [] if is_shared else random.Random(data.seed).sample(split.evaluate.indices, len(split.evaluate))
        count = min(options.search_frames, len(spare) // 4)
        searching, confirming = (Part(split.evaluate.source, spare[i * count : (i + 1) * count]) for i in range(2))
        return searching or split.calibrate, confirming, sorted(spare[: 2 * count])

    def _choose_format(self, stage: str) -> dict[Layer, float]:
        """Settle the stage's format, and return what each of its layers would gain."""
        shipper = self._shippers[stage]
        planned = shipper.declaration
        sizes = {name: shipper.quantizer.multiplications[name] for name in shipper.quantizer.candidates}
        self._formats[stage], saving = "int8", 1.0
        if not sizes or planned.fallback_backends:
            return self._leave_out(stage, sizes, f"auto: the stage falls back to {Backend.PYTORCH}")
        if self._settings.machine.target.is_portable:
            self._notes[stage].append("auto estimated speed by counting multiplications, since there is no GPU")
        else:
            self._half_ms[stage], times = self._time(stage, shipper.forced(HALF)), {}
            for name in ["int8"] if planned.trained_ranges is not None else FORMATS:
                try:
                    times[name] = self._time(stage, shipper.forced(name))
                except BackendError as error:
                    self._notes[stage].append(f"auto cannot use {name}: {str(error).splitlines()[0]}")
            listed = ", ".join(f"{name} {ms:.3f} ms" for name, ms in {HALF: self._half_ms[stage], **times}.items())
            self._notes[stage].append(f"auto measured the engine with every layer in each precision: {listed}")
            best = min(times, key=times.__getitem__, default=None)
            if best is None or not self._is_faster(stage, times[best]):
                return self._leave_out(stage, sizes, "auto: no lower precision is faster than fp16 on this card")
            self._formats[stage], saving = best, (self._half_ms[stage] - times[best]) / max(sum(sizes.values()), 1)
        return {(stage, name): size * saving for name, size in sizes.items()}

    def _unless_slower(self, stage: str, mix: Sequence[Layer], total: int) -> list[Layer]:
        """A layer left out between quantized ones costs two conversions, which can undo the gain."""
        own = [layer for layer in mix if layer[0] == stage]
        if not own or stage not in self._half_ms or len(mix) == total:
            return own
        own_ms = self._time(stage, self._choices(own)[stage])
        self._notes[stage].append(speed_note("the mix", self._formats[stage], own_ms, self._half_ms[stage]))
        if self._is_faster(stage, own_ms):
            return own
        return [*self._leave_out(stage, [name for _, name in own], "auto: the mix that holds is no faster than fp16")]

    def _leave_out(self, stage: str, names: Any, reason: str) -> dict[Layer, float]:
        self._left_out |= {(stage, name): reason for name in names}
        return {}

    def _is_faster(self, stage: str, milliseconds: float) -> bool:
        return milliseconds < self._half_ms[stage] * (1 - LEAST_GAIN)

    def _time(self, stage: str, choice: Choice) -> float:
        return trial_engine_ms(self._shippers[stage], choice, self._settings.stage(stage).engine)

    def _choices(self, mix: Sequence[Layer]) -> dict[str, Choice]:
        return {
            stage: Choice(
                precision=precision,
                layers=sorted(name for each, name in mix if each == stage),
                left_out={name: why for (each, name), why in sorted(self._left_out.items()) if each == stage},
                notes=self._notes[stage],
            )
            if stage in self._open
            else self._shippers[stage].forced(precision)
            for stage, precision in self._formats.items()
        }
