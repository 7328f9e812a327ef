"""How far two results differ. It measures; the report judges."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from stagecast.errors import DeclarationError
from stagecast.model.stages import GraphStage
from stagecast.runtime.backends.runner import Tensors, kind_of
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.records import GraphPlan
from stagecast.verify.measurements import BOX_KEYS, MOST_POINTS, Detections, Difference, PointClasses

_COMPARABLE = torch.Tensor | np.ndarray | np.generic | int | float


def compare(reference: Any, test: Any, name: str = "output") -> dict[str, Difference]:
    """A difference for each tensor, named `name`, `name[0]`, `name[0][1]` and so on."""
    for value in (reference, test):
        if not isinstance(value, _COMPARABLE | list | tuple):
            raise DeclarationError(
                f"'{name}' is a {type(value).__name__}, which cannot be compared. Return tensors, or lists "
                "and tuples of them; only the predictions themselves may be a mapping."
            )
    is_sequence = [isinstance(value, list | tuple) for value in (reference, test)]
    if not any(is_sequence):
        return {name: _compare_tensors(torch.as_tensor(reference), torch.as_tensor(test), name)}
    if not all(is_sequence) or len(reference) != len(test):
        forms = [f"{len(v)} items" if s else "one tensor" for v, s in zip((reference, test), is_sequence, strict=True)]
        return {name: Difference(fault=f"{forms[1]}, but the reference has {forms[0]}")}
    differences: dict[str, Difference] = {}
    for index, pair in enumerate(zip(reference, test, strict=True)):
        differences |= compare(*pair, name=f"{name}[{index}]")
    return differences


def compare_named(reference: Mapping[str, Any], test: Mapping[str, Any]) -> dict[str, Difference]:
    differences: dict[str, Difference] = {}
    for name in {**reference, **test}:
        if name in reference and name in test:
            differences |= compare(reference[name], test[name], name)
        else:
            differences[name] = Difference(fault="missing" if name in reference else "not in the reference")
    return differences


def compare_outputs(
    expected: Tensors, actual: Tensors, inputs: Tensors, stage: GraphStage | GraphPlan, signature: Signature
) -> dict[str, Difference]:
    """A graph's outputs, without the rows that only pad an axis to its capacity."""
    counts: dict[int | str, int] = {
        axis: int(inputs[each.count]) for axis, each in stage.capacities.items() if each.count in inputs
    }
    reference, test = (
        {
            name: tensor[tuple(slice(counts.get(axis)) for axis in signature.outputs[name].shape[: tensor.ndim])]
            for name, tensor in side.items()
        }
        for side in (expected, actual)
    )
    return compare_rows(reference, test, stage.unordered_by) if stage.unordered_by else compare_named(reference, test)


def compare_rows(
    reference: Mapping[str, torch.Tensor], test: Mapping[str, torch.Tensor], key: str
) -> dict[str, Difference]:
    """Outputs whose last axis is in no fixed order, matched by the output `key`, which identifies each entry."""
    differences = compare_named(reference, test)
    if any(each.fault and each.fault.startswith(("shape", "type")) for each in differences.values()):
        return differences
    keys = [side[key].flatten().cpu().numpy() for side in (reference, test)]
    _, *places = np.intersect1d(keys[0], keys[1], return_indices=True)
    matched = [
        {name: tensor[..., rows] for name, tensor in side.items()}
        for side, rows in zip((reference, test), places, strict=True)
    ]
    unmatched = Difference(is_float=False, is_key=True, elements=len(keys[0]), unequal=len(keys[0]) - len(places[0]))
    return compare_named(*matched) | {key: unmatched}


def _compare_tensors(reference: torch.Tensor, test: torch.Tensor, name: str) -> Difference:
    if reference.is_complex():
        raise DeclarationError(f"'{name}' is complex, which cannot be compared. Use torch.view_as_real.")
    if reference.shape != test.shape:
        return Difference(fault=f"shape {list(test.shape)}, but the reference has {list(reference.shape)}")
    if kind_of(reference.dtype) != kind_of(test.dtype):
        return Difference(fault=f"type {test.dtype}, but the reference has {reference.dtype}")
    result = Difference(is_float=reference.is_floating_point(), elements=reference.numel())
    if not result.elements:
        return result
    test = test.to(reference.device)
    # Counted in the tensors' own types: float64 cannot tell large integers apart.
    unequal = (reference != test) & ~(reference.isnan() & test.isnan())
    reference, test = reference.double(), test.double()
    finite = reference.isfinite() & test.isfinite()
    if broken := int((unequal & ~finite).sum()):
        result.fault = f"{broken:,} of {result.elements:,} values are NaN or infinite on one side only"
    elif reference.isnan().all():
        result.fault = "all NaN, in the reference too"
    gaps = torch.where(finite, (reference - test).abs(), 0)
    result.unequal, result.max_abs, result.sum_abs = int(unequal.sum()), float(gaps.max()), float(gaps.sum())
    result.scale = float(torch.where(reference.isfinite(), reference.abs(), 0).max())
    return result


def are_detections(predictions: Mapping[str, Any]) -> bool:
    boxes, scores, labels = (predictions.get(key) for key in BOX_KEYS)
    if not (isinstance(boxes, torch.Tensor) and isinstance(scores, torch.Tensor) and isinstance(labels, torch.Tensor)):
        return False
    return boxes.ndim == 2 and boxes.shape[1] in (7, 9) and scores.shape == labels.shape == boxes.shape[:1]


def as_detections(predictions: Mapping[str, Any]) -> Detections | None:
    """None if a value is not finite."""
    if not (predictions["boxes"].isfinite().all() and predictions["scores"].isfinite().all()):
        return None
    return Detections(**{key: predictions[key].tolist() for key in Detections.model_fields if key in predictions})


def are_point_classes(predictions: Mapping[str, Any], points: torch.Tensor | None) -> bool:
    labels = predictions.get("labels")
    if points is None or points.ndim != 2 or points.shape[1] < 2 or not isinstance(labels, torch.Tensor):
        return False
    return labels.shape == points.shape[:1] and kind_of(labels.dtype) == "integer" and not are_detections(predictions)


def as_point_classes(labels: torch.Tensor, test: torch.Tensor | None = None) -> PointClasses:
    stride = len(labels) // MOST_POINTS + 1
    flips = [] if test is None else (labels != test).nonzero()[:, 0].tolist()
    shown = flips[:: len(flips) // MOST_POINTS + 1]
    return PointClasses(stride=stride, labels=labels[::stride].tolist(), flips=shown, flip_count=len(flips))
