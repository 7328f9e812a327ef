"""The coders' `decode` as Triton kernels: fixed shapes, and no wait for the host.

Each task has its own list of candidates, and its own programs. A head without tasks counts as one task.
peak_kernels.py explains the keys. `cells` is the maps' origin in x and y, then a cell's size in x and y.
"""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from stagecast.lidar.angle_kernel import atan2
from stagecast.lidar.boxes import CLASS_SPACING
from stagecast.lidar.nms_kernel import CIRCLE_ROWS, ROTATED_ROWS, element_at, suppress
from stagecast.models.centerpoint.coder import BoxCoder, Boxes
from stagecast.models.centerpoint.head import HeadMaps
from stagecast.models.centerpoint.peak_kernels import best_peaks, proposal_of, value_at, with_strides
from stagecast.models.centerpoint.tasks import TaskCoder

SORT_BLOCK = 8


class _Lists(NamedTuple):
    """How a coder fills and suppresses its lists of candidates, one for each task."""

    classes: tuple[int, ...]  # how many each task has
    length: int  # of one list
    peak_radius: int  # 0 for no peak filter
    footprint_rows: int  # CIRCLE_ROWS or ROTATED_ROWS
    limits: tuple[float, ...]  # each task's radius or IoU


@triton.jit
def _place(key: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A peak's label, y and x."""
    proposal = proposal_of(key)
    return proposal // (HEIGHT * WIDTH), proposal // WIDTH % HEIGHT, proposal % WIDTH


@triton.jit
def _center(reg: tl.tuple, task: tl.tensor, y: tl.tensor, x: tl.tensor, real: tl.tensor, cells: tl.tuple) -> tl.tuple:
    center_x = (x + value_at(reg, 2 * task, y, x, real, 0.0)) * cells[2] + cells[0]
    center_y = (y + value_at(reg, 2 * task + 1, y, x, real, 0.0)) * cells[3] + cells[1]
    return center_x, center_y


@triton.jit
def _yaw(rot: tl.tuple, task: tl.tensor, y: tl.tensor, x: tl.tensor, real: tl.tensor) -> tl.tensor:
    return atan2(value_at(rot, 2 * task, y, x, real, 0.0), value_at(rot, 2 * task + 1, y, x, real, 1.0))


@triton.jit
def _sort_candidates(
    best: tl.tensor, points_seen: tl.tensor, reg: tl.tuple, dim: tl.tuple, rot: tl.tuple, ranked: tl.tensor,
    footprints: tl.tensor, candidates: tl.tensor, cells: tl.tuple, SPACING: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, STARTS: tl.constexpr, ROWS: tl.constexpr, LENGTH: tl.constexpr, TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sort each task's peaks, and write what NMS reads. They lie in `best` from its entry of STARTS to the next."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    every = tl.arange(0, TILE)
    task = tl.program_id(1)
    start, end = element_at(STARTS, task), element_at(STARTS, task + 1)
    key = tl.load(best + start + index, start + index < end, other=0)
    all_keys = tl.load(best + start + every, start + every < end, other=0)
    rank = tl.sum((all_keys[None, :] > key[:, None]).to(tl.int32), 1)  # the keys are distinct, so the ranks are too
    if tl.program_id(0) == 0:
        tl.store(candidates + task, tl.where(tl.load(points_seen) > 0, tl.sum((all_keys > 0).to(tl.int32)), 0))
    real = (key > 0) & (rank < LENGTH)
    label, y, x = _place(key, HEIGHT, WIDTH)
    center_x, center_y = _center(reg, task, y, x, real, cells)
    footprint = footprints + task * ROWS * LENGTH + rank
    tl.store(ranked + task * LENGTH + rank, key, real)
    tl.store(footprint, center_x + label * SPACING, real)
    tl.store(footprint + LENGTH, center_y, real)
    if ROWS > 2:  # rotated NMS
        for axis in tl.static_range(2):
            tl.store(footprint + (2 + axis) * LENGTH, tl.exp(value_at(dim, 3 * task + axis, y, x, real, 0.0)), real)
        yaw = _yaw(rot, task, y, x, real)
        tl.store(footprint + 4 * LENGTH, tl.cos(yaw), real)
        tl.store(footprint + 5 * LENGTH, tl.sin(yaw), real)


@triton.jit
def _kept_keys(
    lists: tl.tuple, task: tl.tensor, LENGTH: tl.constexpr, MOST: tl.constexpr, MOST_TILE: tl.constexpr
) -> tl.tensor:
    ranked, kept, counts = lists
    slot = tl.arange(0, MOST_TILE)
    real = slot < tl.load(counts + task)
    return tl.load(ranked + task * LENGTH + tl.load(kept + task * MOST + slot, real, other=0), real, other=0)


@triton.jit
def _decode_kept(
    lists: tl.tuple, heatmap: tl.tuple, reg: tl.tuple, height: tl.tuple, dim: tl.tuple, rot: tl.tuple, vel: tl.tuple,
    boxes: tl.tensor, scores: tl.tensor, labels: tl.tensor, proposals: tl.tensor, cells: tl.tuple,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TASKS: tl.constexpr, LENGTH: tl.constexpr, MOST: tl.constexpr,
    MOST_TILE: tl.constexpr,
) -> None:  # fmt: skip
    task = tl.program_id(0)
    key = _kept_keys(lists, task, LENGTH, MOST, MOST_TILE)
    real = key > 0
    row = tl.arange(0, MOST_TILE)
    for step in tl.static_range(1, TASKS):  # the other tasks' better boxes come first
        other_keys = _kept_keys(lists, (task + step) % TASKS, LENGTH, MOST, MOST_TILE)
        row += tl.sum((other_keys[None, :] > key[:, None]).to(tl.int32), 1)
    label, y, x = _place(key, HEIGHT, WIDTH)
    center_x, center_y = _center(reg, task, y, x, real, cells)
    box = boxes + row * 9
    tl.store(box, center_x, real)
    tl.store(box + 1, center_y, real)
    tl.store(box + 2, value_at(height, task, y, x, real, 0.0), real)
    for axis in tl.static_range(3):
        tl.store(box + 3 + axis, tl.exp(value_at(dim, 3 * task + axis, y, x, real, 0.0)), real)
    tl.store(box + 6, _yaw(rot, task, y, x, real), real)
    for axis in tl.static_range(2):
        tl.store(box + 7 + axis, value_at(vel, 2 * task + axis, y, x, real, 0.0), real)
    tl.store(scores + row, tl.sigmoid(value_at(heatmap, label, y, x, real, 0.0)), real)
    tl.store(labels + row, label, real)
    tl.store(proposals + row, proposal_of(key), real)


def decode_boxes(coder: BoxCoder, maps: HeadMaps, points_seen: torch.Tensor) -> tuple[Boxes, torch.Tensor]:
    """Tensors of `max_boxes` rows for each task, and how many of the rows are boxes: none, if `points_seen` is 0."""
    _, classes, height, width = maps.heatmap.shape
    count = min(coder.proposals_per_class, height * width)
    most = coder.max_boxes
    lists = _lists_of(coder, classes, count)
    tasks = len(lists.classes)
    widest = max(lists.classes) * count
    starts = tuple(count * first for first in accumulate(lists.classes, initial=0))
    cells = tuple(map(float, (*coder.origin, *coder.cell_size)))
    heatmap, reg, z, dim, rot, vel = map(with_strides, maps)

    best = best_peaks(maps.heatmap, coder.score_threshold, count, lists.peak_radius)
    ranked = best.new_empty(tasks, lists.length)
    candidates = best.new_empty(tasks)
    footprints = best.new_empty(tasks, lists.footprint_rows, lists.length, dtype=torch.float32)
    _sort_candidates[(triton.cdiv(widest, SORT_BLOCK), tasks)](
        best, points_seen, reg, dim, rot, ranked, footprints, candidates, cells,
        CLASS_SPACING if coder.nms_per_class else 0.0, height, width, starts, lists.footprint_rows, lists.length,
        triton.next_power_of_2(widest), SORT_BLOCK,
    )  # fmt: skip
    kept, counts = suppress(footprints, candidates, lists.limits, most)
    result = {
        "boxes": footprints.new_empty(tasks * most, 9),
        "scores": footprints.new_empty(tasks * most),
        "labels": best.new_empty(tasks * most),
        "proposals": best.new_empty(tasks * most),
    }
    _decode_kept[(tasks,)](
        (ranked, kept, counts), heatmap, reg, z, dim, rot, vel, *result.values(), cells, height, width, tasks,
        lists.length, most, triton.next_power_of_2(most),
    )  # fmt: skip
    total = counts.sum() if tasks > 1 else counts[0]  # the sum would cost a launch
    return result, total


def _lists_of(coder: BoxCoder, classes: int, peaks_per_class: int) -> _Lists:
    if not isinstance(coder, TaskCoder):
        length = classes * peaks_per_class
        return _Lists((classes,), length, peak_radius=1, footprint_rows=CIRCLE_ROWS, limits=(coder.nms_radius,))
    length = min(coder.proposals_per_class, max(coder.tasks) * peaks_per_class)
    if coder.nms_iou is None:
        return _Lists(coder.tasks, length, peak_radius=0, footprint_rows=CIRCLE_ROWS, limits=coder.radii)
    limits = (coder.nms_iou,) * len(coder.tasks)
    return _Lists(coder.tasks, length, peak_radius=0, footprint_rows=ROTATED_ROWS, limits=limits)
