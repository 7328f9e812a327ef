"""Random detections, and what nuscenes-devkit makes of them."""

import numpy as np
import pytest

CLASSES = ("car", "truck", "pedestrian")


def random_frames(count, seed=0, objects=30):
    """(predictions, labels): most objects are found roughly, some twice, and some detections are false."""
    rng, frames = np.random.default_rng(seed), []
    for _ in range(count):
        truths = rng.uniform([-60, -60, -1, 1, 1, 1, -3, -5, -5], [60, 60, 1, 5, 3, 3, 3, 5, 5], (objects, 9))
        classes, found = rng.integers(3, size=objects), rng.integers(objects, size=2 * objects)
        noise = rng.exponential(0.6, (len(found), 1))
        boxes = truths[found] + rng.normal(size=(len(found), 9)) * noise * [1, 1, 1, 0, 0, 0, 1, 1, 1]
        boxes[:, 3:6] *= rng.uniform(0.8, 1.2, (len(found), 3))
        truths[rng.random(objects) < 0.2, 7:] = np.nan
        predictions = {"boxes": boxes, "scores": np.exp(-noise[:, 0]), "labels": classes[found]}
        frames.append((predictions, {"boxes": truths, "classes": classes}))
    return frames


def devkit_boxes(frames, near=0, far=np.inf):
    pytest.importorskip("nuscenes")
    from nuscenes.eval.common.data_classes import EvalBoxes
    from nuscenes.eval.detection.data_classes import DetectionBox

    truths, predictions = EvalBoxes(), EvalBoxes()
    for token, (found, labels) in enumerate(frames):
        sides = (
            (truths, labels["boxes"], labels["classes"], [-1] * len(labels["boxes"])),
            (predictions, found["boxes"], found["labels"], found["scores"]),
        )
        for collection, *columns in sides:
            boxes = [
                DetectionBox(
                    str(token),
                    box[:3],
                    box[[4, 3, 5]],
                    (np.cos(box[6] / 2), 0, 0, np.sin(box[6] / 2)),
                    box[7:],
                    detection_name=CLASSES[label],
                    detection_score=float(score),
                )
                for box, label, score in zip(*columns, strict=True)
                if near <= np.hypot(*box[:2]) < far
            ]
            collection.add_boxes(str(token), boxes)
    return truths, predictions


def devkit_values(truths, predictions):
    """By class: the AP, then the translation, scale, orientation and velocity errors."""
    from nuscenes.eval.common.utils import center_distance
    from nuscenes.eval.detection.algo import accumulate, calc_ap, calc_tp

    values = {}
    for name in CLASSES:
        curves = [accumulate(truths, predictions, name, center_distance, limit) for limit in (0.5, 1, 2, 4)]
        errors = [calc_tp(curves[2], 0.1, error) for error in ("trans_err", "scale_err", "orient_err", "vel_err")]
        values[name] = [np.mean([calc_ap(curve, 0.1, 0.1) for curve in curves]), *errors]
    return values
