import math
import random

import pytest
import torch

from stagecast import BoxSelection
from stagecast.lidar.detection import Detection3D
from stagecast.verify.tasks import box_matching

SELECTION = BoxSelection(score_threshold=0.3, max_boxes=4, rival_distance=1.5)
# (x, score): their scores differ by 0.002, which is then the measured error.
FIRST, SECOND = [(0, 0.9), (10, 0.8)], [(0, 0.902), (10, 0.8)]


def found(rows, yaw=0.0, label=0):
    boxes = torch.tensor([[x, 0, 0, 4, 2, 1.5, yaw] for x, _ in rows])
    return box_matching.Boxes.of({"boxes": boxes, "scores": [s for _, s in rows], "labels": [label] * len(rows)})


def agree(frames, selection):
    task = Detection3D()
    return box_matching.agree([box_matching.pair_up(*frame, task) for frame in frames], selection, task)


@pytest.mark.parametrize("seed", range(5))
def test_order_does_not_matter(seed):
    rows = [(0.3 * i, 0.5 + i / 100) for i in range(20)]
    result = agree([(found(rows), found(random.Random(seed).sample(rows, 20)))], BoxSelection())
    assert (result.matched, max(map(max, result.shifts.values()))) == (20, 0)


@pytest.mark.parametrize(
    ("reference", "test", "lost_gained_ties"),
    [
        ([(20, 0.302)], [], (0, 0, 1)),  # at the threshold
        ([(20, 0.31)], [], (1, 0, 0)),
        ([], [(20, 0.6)], (0, 1, 0)),
        ([(20, 0.6)], [(21, 0.601)], (0, 0, 2)),  # a rival took its place
        ([(20, 0.6)], [(21, 0.5)], (1, 1, 0)),
        ([(20, 0.6)], [(22, 0.6)], (1, 1, 0)),
        ([(20, 0.7), (30, 0.5)], [(20, 0.7), (40, 0.501)], (0, 0, 2)),  # the last of a full list
        ([(20, 0.7), (30, 0.5)], [(40, 0.7), (30, 0.5)], (1, 1, 0)),
    ],
)
def test_only_what_the_score_error_explains_is_a_tie(reference, test, lost_gained_ties):
    result = agree([(found(FIRST + reference), found(SECOND + test))], SELECTION)
    assert (result.lost, result.gained, result.ties) == lost_gained_ties


def test_another_class_is_no_match():
    assert agree([(found(FIRST), found(FIRST, label=1))], SELECTION).matched == 0


def test_heading_wraps_around_but_a_flip_counts():
    assert agree([(found(FIRST, 3.14), found(FIRST, -3.14))], SELECTION).shifts["heading"][0] < 0.004
    assert agree([(found(FIRST, 0), found(FIRST, math.pi))], SELECTION).shifts["heading"][0] == pytest.approx(math.pi)
