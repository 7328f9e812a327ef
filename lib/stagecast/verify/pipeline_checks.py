"""The whole pipeline, as `load` runs it, against the model's plain forward pass."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from stagecast.errors import DataError, describe
from stagecast.model import import_paths
from stagecast.model.building import call_forward, class_names, has_forward
from stagecast.model.config import Endpoint, Factory, Scenario
from stagecast.model.samples import LABELS, Sample, model_inputs
from stagecast.model.stages import Backend, Padded
from stagecast.runtime.backends.pytorch import true_fp32
from stagecast.runtime.backends.runner import Tensors, usable_device
from stagecast.runtime.loading import PipelineCache
from stagecast.runtime.pipeline import ASSEMBLY, StagedPipeline
from stagecast.verify.comparator import (
    are_detections,
    are_point_classes,
    as_detections,
    as_point_classes,
    compare_named,
)
from stagecast.verify.measurements import MOST_PICTURES, PIPELINE, Check, Detections, Difference, Measurements, Role
from stagecast.verify.metric import PairedMetric
from stagecast.verify.scenarios import pipeline_scenarios, reference_endpoint

# The stages run in PyTorch only to say whose fault a difference is, and a few frames show that.
BLAME_FRAMES = 4
Predictor = Callable[[Tensors], Any]


def named(predictions: Any, names: Sequence[str] = ()) -> dict[str, Any]:
    """Predictions as a mapping. Unnamed ones take `names`, in order, if there are as many."""
    if isinstance(predictions, Mapping):
        return dict(predictions)
    fields = getattr(predictions, "_fields", None)
    if fields and (not names or set(fields) == set(names)):
        return dict(zip(fields, predictions, strict=True))
    if isinstance(predictions, tuple | list) and len(predictions) == len(names) > 1:
        return dict(zip(names, predictions, strict=True))
    return {names[0] if len(names) == 1 else "predictions": predictions}


def reference_predictor(cache: PipelineCache, endpoint: Endpoint, names: Sequence[str]) -> Predictor:
    """For PyTorch, the plain forward pass in true fp32, so that fast glue cannot agree with itself."""
    device = usable_device(endpoint.device)
    model = cache.model(device)
    if endpoint.backend is not Backend.PYTORCH or not has_forward(model):
        predict: Predictor = cache.get(endpoint.backend, device)
    else:
        predict = partial(_forward, model, device, names)

    def in_true_fp32(sample: Tensors) -> Any:
        with torch.no_grad(), true_fp32():
            return predict(sample)

    return in_true_fp32


def _forward(model: torch.nn.Module, device: torch.device, names: Sequence[str], sample: Tensors) -> Any:
    result = call_forward(model, {name: tensor.to(device, copy=True) for name, tensor in sample.items()})
    # Many models stop at the raw fields, and leave decoding to assemble_predictions.
    if hasattr(model, ASSEMBLY) and isinstance(result, Mapping) and not set(names) <= result.keys():
        result = getattr(model, ASSEMBLY)(result)
    if isinstance(result, Padded):
        result = result.trimmed()
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), result)


def paired_metric(function: Factory | None, project: Path, model: object) -> PairedMetric:
    score = partial(import_paths.resolve(function.target, project), **function.args) if function else None
    return PairedMetric(score, class_names(model))


class PipelineVerifier:
    def __init__(
        self, cache: PipelineCache, samples: Sequence[Sample], names: Sequence[str], metric: Factory | None = None
    ) -> None:
        self._cache, self._names, self._metric = cache, names, metric
        self._samples, self._labels = [model_inputs(each) for each in samples], [each.get(LABELS) for each in samples]
        self._not_run: list[str] = []
        self._expected: dict[Endpoint, list[dict[str, Any]]] = {}

    def measure(self, configured: Sequence[Scenario] | None) -> Measurements:
        scenarios, self._not_run = pipeline_scenarios(self._cache.manifest, configured)
        pytorch = reference_endpoint(self._cache.manifest.target)
        checks = [self._check(Role.REPEAT, pytorch, pytorch), self._check(Role.STAGES, pytorch, pytorch)]
        checks += [self._check(Role.BACKEND, scenario.ref, scenario.test) for scenario in scenarios]
        return Measurements(checks=checks, not_run=self._not_run)

    def check_import(self, saved_file: Path, indices: Sequence[int]) -> Check:
        """`indices` are the frames' places in their source, by which the saved predictions go."""
        endpoint = reference_endpoint(self._cache.manifest.target)
        check = Check(subject=PIPELINE, role=Role.IMPORT, ref=str(saved_file), test=str(endpoint))
        try:
            content = torch.load(saved_file, map_location="cpu", weights_only=True)
            saved = content if isinstance(content, Mapping) else dict(enumerate(content))
            for index, actual in zip(indices, self._reference(endpoint), strict=True):
                if index in saved:
                    # Another framework numbers its proposals in its own way, so only what it saved is used.
                    expected = named(saved[index], self._names)
                    actual = {name: value for name, value in actual.items() if name in expected}
                    check.detections += filter(None, [add_frame(check, expected, actual)])
                    check.frames += 1
            if not check.frames:
                raise DataError(f"{saved_file} has predictions for none of the verification frames, {list(indices)}.")
        except Exception as error:  # whatever stops a check is its result
            check.error = describe(error)
        return check

    def _check(self, role: Role, ref: Endpoint, test: Endpoint) -> Check:
        check = Check(subject=PIPELINE, role=role, ref=str(ref), test=str(test))
        try:
            expected = self._reference(ref)
            order = list(range(len(self._samples)))
            if role is Role.REPEAT:
                predict, order = reference_predictor(self._cache, ref, self._names), [0]
            else:
                predict = pipeline = self._cache.get(test.backend, test.device)
                check.executed_by = {name: runner.executed_by for name, runner in pipeline.runners.items()}
            if role is Role.STAGES:
                order = order[:BLAME_FRAMES]
            if test.backend is Backend.TENSORRT:
                # Twice in a row records a CUDA graph; going back shows what a frame leaves behind.
                order = [*sorted(order * 2), *reversed(order)]
            metric = paired_metric(self._metric, self._cache.project, getattr(predict, "model", None))
            for position, number in enumerate(order):
                actual = named(predict(self._samples[number]), self._names)
                pair = add_frame(check, expected[number], actual)
                if pair and (number, pair) not in zip(check.detection_frames, check.detections, strict=True):
                    check.detections.append(pair)
                    check.detection_frames.append(number)
                is_sound = not any(difference.fault for difference in check.outputs.values())
                if role is Role.BACKEND and is_sound and number not in order[position + 1 :]:
                    metric.add(expected[number], actual, self._labels[number])
                    if are_point_classes(actual, self._samples[number].get("points")):
                        classes = as_point_classes(expected[number]["labels"], actual["labels"])
                        worst = sorted(
                            [*check.point_classes.items(), (number, classes)], key=lambda each: -each[1].flip_count
                        )
                        check.point_classes = dict(worst[:MOST_PICTURES])
            check.frames, check.metric = len(set(order)), metric.result()
            self._not_run += filter(None, [metric.unusable])
            if test.backend is Backend.TENSORRT and isinstance(predict, StagedPipeline):
                check.notes.append(_capture_note(predict))
        except Exception as error:  # whatever stops a check is its result
            check.error = describe(error)
        return check

    def _reference(self, endpoint: Endpoint) -> list[dict[str, Any]]:
        if endpoint not in self._expected:
            predict = reference_predictor(self._cache, endpoint, self._names)
            self._expected[endpoint] = [named(predict(sample), self._names) for sample in self._samples]
        return self._expected[endpoint]


def add_frame(check: Check, expected: dict[str, Any], actual: dict[str, Any]) -> tuple[Detections, Detections] | None:
    """Add one frame's differences. Boxes have no order, so they are returned for the report to match."""
    if not (are_detections(expected) and are_detections(actual)):
        check.add(compare_named(expected, actual))
        return None

    def others(predictions: dict[str, Any]) -> dict[str, Any]:
        per_box = predictions["scores"].shape
        return {name: value for name, value in predictions.items() if getattr(value, "shape", (-1,))[:1] != per_box}

    shared = others(expected).keys() & others(actual).keys()
    check.add(compare_named(*({name: each[name] for name in sorted(shared)} for each in (expected, actual))))
    reference, test = as_detections(expected), as_detections(actual)
    if reference and test and expected["boxes"].shape[1] == actual["boxes"].shape[1]:
        return reference, test
    check.add({"boxes": Difference(fault="a box or a score is NaN or infinite, or the boxes' columns differ")})
    return None


def _capture_note(pipeline: StagedPipeline) -> str:
    if pipeline.capture_blocker:
        return f"the pipeline is not one CUDA graph, because stage {pipeline.capture_blocker}"
    return "the whole pipeline replays as one CUDA graph" if pipeline.graph_count else "no CUDA graph was recorded"
