"""The search behind `auto`: choose each stage's format, rank its layers, and try mixes against the gates."""

import random
import sys
from collections.abc import Iterable, Sequence
from functools import partial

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
    """A *mix* is a list of the layers that are quantized. The other layers stay in fp16."""

    def __init__(self, job: Job, settings: SearchSettings, shippers: dict[str, GraphShipper], trials: Trials) -> None:
        self._job = job
        self._settings = settings
        self._shippers = shippers
        self._trials = trials
        self._formats = {stage: settings.stage(stage).precision.name for stage in shippers}
        self._searched_stages = [stage for stage, name in self._formats.items() if name == AUTO]
        self._notes: dict[str, list[str]] = {stage: [] for stage in self._formats}
        self._half_ms: dict[str, float] = {}
        self._left_out: dict[Layer, str] = {}

    def run(self) -> Search:
        gain: dict[Layer, float] = {}
        for stage in self._searched_stages:
            gain |= self._choose_format(stage)
        searching, confirming, used = self._frames()
        sensitivity = {layer: self._trials.output_error(self._choices([layer])) for layer in gain}

        def holds(frames: Part, margin: float, mix: Sequence[Layer]) -> bool:
            share = self._trials.gate_share(self._choices(mix), frames)
            print(f"{self._job.model}: {len(mix)} of {len(gain)} layers use {share:.0%} of a gate", file=sys.stderr)
            return share * margin <= 1

        mix = fastest_mix(sensitivity, gain, partial(holds, searching, SUGGESTED_MARGIN))
        if confirming:
            mix = retreat(mix, sensitivity, partial(holds, confirming, 1))
        for layer in gain.keys() - set(mix):
            error = sensitivity[layer]
            self._left_out[layer] = f"auto: a gate fails with it; alone, it moves the outputs by {error:.2%}"
        kept: list[Layer] = []
        for stage in self._searched_stages:
            kept += self._kept_if_faster(stage, mix, len(gain))

        confirmed = f"confirmed on {len(confirming)} others" if confirming else "confirmed by verification alone"
        for stage in self._searched_stages:
            if candidates := _layers_of(stage, gain):
                self._notes[stage].append(
                    f"auto quantized {len(_layers_of(stage, kept))} of {len(candidates)} layers to "
                    f"{self._formats[stage]}: searched on {len(searching)} frames, {confirmed}"
                )
        return Search(stages=self._choices(kept), frames_used=used if gain else [])

    def _frames(self) -> tuple[Part, Part, list[int]]:
        """The frames to search on, those to confirm on, and the indices of both in the evaluation set.

        They take at most half of that set. If it has too few, the search uses the calibration frames. Verification's
        frames are never used, so that the verdict is on frames that no choice has seen.
        """
        data, options = self._settings.data, self._settings.quantization
        with self._job.watcher.watching("data"):
            split = split_frames(data, PROJECT, options.frames, self._trials.task.classes)
        is_shared = split.evaluate is split.verify or (data.evaluate and data.evaluate == data.verify)
        spare = [] if is_shared else random.Random(data.seed).sample(split.evaluate.indices, len(split.evaluate))
        count = min(options.search_frames, len(spare) // 4)
        searching = Part(split.evaluate.source, spare[:count])
        confirming = Part(split.evaluate.source, spare[count : 2 * count])
        return searching or split.calibrate, confirming, sorted(spare[: 2 * count])

    def _choose_format(self, stage: str) -> dict[Layer, float]:
        """Settle the stage's format, and return how much speed quantizing each of its layers would gain."""
        shipper = self._shippers[stage]
        sizes = {name: shipper.quantizer.multiplications[name] for name in shipper.quantizer.candidates}
        self._formats[stage] = "int8"
        if not sizes or shipper.declaration.fallback_backends:
            self._leave_out(stage, sizes, f"auto: the stage falls back to {Backend.PYTORCH}")
            return {}
        if self._settings.machine.target.is_portable:
            self._notes[stage].append("auto estimated speed by counting multiplications, since there is no GPU")
            return {(stage, name): float(size) for name, size in sizes.items()}

        times = self._time_formats(stage)
        best = min(times, key=times.__getitem__, default=None)
        if best is None or not self._is_faster(stage, times[best]):
            self._leave_out(stage, sizes, "auto: no lower precision is faster than fp16 on this card")
            return {}
        self._formats[stage] = best
        # The time that is saved is shared among the layers by their multiplications.
        saving = (self._half_ms[stage] - times[best]) / max(sum(sizes.values()), 1)
        return {(stage, name): size * saving for name, size in sizes.items()}

    def _time_formats(self, stage: str) -> dict[str, float]:
        """Time the engine in fp16, and return its milliseconds in each 8-bit format that can be built."""
        shipper = self._shippers[stage]
        self._half_ms[stage] = self._time(stage, shipper.forced(HALF))
        is_trained_for_int8 = shipper.declaration.trained_ranges is not None
        formats = ["int8"] if is_trained_for_int8 else FORMATS
        times = {}
        for name in formats:
            try:
                times[name] = self._time(stage, shipper.forced(name))
            except BackendError as error:
                self._notes[stage].append(f"auto cannot use {name}: {str(error).splitlines()[0]}")
        listed = ", ".join(f"{name} {ms:.3f} ms" for name, ms in {HALF: self._half_ms[stage], **times}.items())
        self._notes[stage].append(f"auto measured the engine with every layer in each precision: {listed}")
        return times

    def _kept_if_faster(self, stage: str, mix: Sequence[Layer], total: int) -> list[Layer]:
        """The stage's layers in the mix, or none if its engine is then no faster than in fp16.

        A layer left out between quantized ones costs two conversions, which can undo the gain.
        """
        own = [layer for layer in mix if layer[0] == stage]
        is_timed_already = len(mix) == total
        if not own or stage not in self._half_ms or is_timed_already:
            return own
        own_ms = self._time(stage, self._choices(own)[stage])
        self._notes[stage].append(speed_note("the mix", self._formats[stage], own_ms, self._half_ms[stage]))
        if self._is_faster(stage, own_ms):
            return own
        self._leave_out(stage, _layers_of(stage, own), "auto: the mix that holds is no faster than fp16")
        return []

    def _leave_out(self, stage: str, names: Iterable[str], reason: str) -> None:
        self._left_out |= {(stage, name): reason for name in names}

    def _is_faster(self, stage: str, milliseconds: float) -> bool:
        return milliseconds < self._half_ms[stage] * (1 - LEAST_GAIN)

    def _time(self, stage: str, choice: Choice) -> float:
        return trial_engine_ms(self._shippers[stage], choice, self._settings.stage(stage).engine)

    def _choices(self, mix: Sequence[Layer]) -> dict[str, Choice]:
        choices = {}
        for stage, precision in self._formats.items():
            if stage in self._searched_stages:
                left_out = {name: self._left_out[stage, name] for name in _layers_of(stage, self._left_out)}
                layers = _layers_of(stage, mix)
                choices[stage] = Choice(precision=precision, layers=layers, left_out=left_out, notes=self._notes[stage])
            else:
                choices[stage] = self._shippers[stage].forced(precision)
        return choices


def _layers_of(stage: str, layers: Iterable[Layer]) -> list[str]:
    """The names of those that belong to this stage, sorted."""
    return sorted(name for owner, name in layers if owner == stage)
