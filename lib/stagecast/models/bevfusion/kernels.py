"""The voxels' encoding and the boxes' decoding as Triton kernels. In PyTorch they are some forty small launches."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from stagecast.lidar import boxes as box_operations
from stagecast.lidar.angle_kernel import atan2
from stagecast.lidar.nms_kernel import suppress
from stagecast.models.bevfusion.coder import Proposals, QueryCoder

VOXEL_BLOCK, SORT_BLOCK = 32, 8
CLASS_SPACING = tl.constexpr(box_operations.CLASS_SPACING)


@triton.jit
def _encode_means(
    means: tl.tensor, lowest: tl.tensor, frequencies: tl.tensor, phases: tl.tensor, result: tl.tensor, total: tl.tensor,
    FEATURES: tl.constexpr, OCTAVES: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    wave = column % (FEATURES * OCTAVES)
    is_used = column < 2 * FEATURES * OCTAVES
    feature = wave // OCTAVES
    offset = tl.load(means + row * FEATURES + feature, row < total, other=0.0) - tl.load(lowest + feature)
    angle = tl.load(phases + column // (FEATURES * OCTAVES), is_used, other=0.0) + offset * tl.load(frequencies + wave)
    tl.store(result + row * WIDTH + column, tl.where(is_used, tl.sin(angle), 0.0), (row < total) & (column < WIDTH))


def encode_means(
    means: torch.Tensor, lowest: torch.Tensor, frequencies: torch.Tensor, phases: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """SparseEncoder.encoded, with zeros up to the multiple of 16 channels that a product needs."""
    total = len(means)
    width = triton.cdiv(2 * frequencies.numel(), 16) * 16
    result = means.new_empty(total, width, dtype=dtype)
    _encode_means[(triton.cdiv(total, VOXEL_BLOCK),)](
        means.contiguous(), lowest.contiguous(), frequencies.contiguous(), phases, result, total, *frequencies.shape,
        width, triton.next_power_of_2(width), VOXEL_BLOCK,
    )  # fmt: skip
    return result


# In the kernels below, `proposals` has the fields of Proposals: 0 bbox_pred, 1 score, 2 label_pred, 3 peak_score and
# 4 proposal. `geometry` is the map's origin in x and y, then its cell size in x and y.


@triton.jit
def _value(
    proposals: tl.tuple, channel: tl.tensor, index: tl.tensor, mask: tl.tensor, TOTAL: tl.constexpr
) -> tl.tensor:
    return tl.load(proposals[0] + channel * TOTAL + index, mask, other=0.0).to(tl.float32)


@triton.jit
def _score(proposals: tl.tuple, index: tl.tensor, TOTAL: tl.constexpr) -> tl.tensor:
    """NaN comes first, as in torch's sort, so that every rank is taken once and a fault is not hidden."""
    score = tl.load(proposals[1] + index, index < TOTAL, other=float("-inf")).to(tl.float32)
    return tl.where(score == score, score, float("inf"))


@triton.jit
def _sort_proposals(
    proposals: tl.tuple, points_seen: tl.tensor, ranked: tl.tensor, centers: tl.tensor, passing: tl.tensor,
    geometry: tl.tuple, threshold: tl.tensor, SUPPRESSED: tl.constexpr, TOTAL: tl.constexpr, TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Rank each proposal by counting the better ones. Writes QueryCoder.nms_centers in that order."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    every = tl.arange(0, TILE)[None, :]
    real = index < TOTAL
    score = _score(proposals, index, TOTAL)[:, None]
    rivals = _score(proposals, every, TOTAL)
    rank = tl.sum(((rivals > score) | ((rivals == score) & (every < index[:, None]))).to(tl.int32), 1)
    if tl.program_id(0) == 0:
        tl.store(passing, tl.where(tl.load(points_seen) > 0, tl.sum((rivals > threshold).to(tl.int32)), 0))
    label = tl.load(proposals[2] + index, real, other=0)
    shift = tl.where(label < SUPPRESSED, label, SUPPRESSED + rank) * CLASS_SPACING
    tl.store(ranked + rank, index, real)
    tl.store(centers + rank, _value(proposals, 0, index, real, TOTAL) * geometry[2] + geometry[0] + shift, real)
    tl.store(centers + TOTAL + rank, _value(proposals, 1, index, real, TOTAL) * geometry[3] + geometry[1], real)


@triton.jit
def _decode_kept(
    proposals: tl.tuple, ranked: tl.tensor, kept: tl.tensor, boxes: tl.tensor, scores: tl.tensor, labels: tl.tensor,
    indices: tl.tensor, margins: tl.tensor, geometry: tl.tuple, TOTAL: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """QueryCoder.candidates, for the proposals that suppression kept."""
    slot = tl.arange(0, TILE)
    real = slot < TOTAL
    index = tl.load(ranked + tl.load(kept + slot, real, other=0))
    box = boxes + slot * 9
    for axis in tl.static_range(2):
        tl.store(box + axis, _value(proposals, axis, index, real, TOTAL) * geometry[2 + axis] + geometry[axis], real)
        tl.store(box + 7 + axis, _value(proposals, 8 + axis, index, real, TOTAL), real)
    tl.store(box + 2, _value(proposals, 2, index, real, TOTAL), real)
    for axis in tl.static_range(3, 6):
        tl.store(box + axis, tl.exp(_value(proposals, axis, index, real, TOTAL)), real)
    tl.store(box + 6, atan2(_value(proposals, 6, index, real, TOTAL), _value(proposals, 7, index, real, TOTAL)), real)
    tl.store(scores + slot, tl.load(proposals[1] + index), real)
    tl.store(labels + slot, tl.load(proposals[2] + index), real)
    tl.store(margins + slot, tl.load(proposals[3] + index) - tl.load(proposals[3] + TOTAL - 1), real)
    tl.store(indices + slot, tl.load(proposals[4] + index), real)


def decode_boxes(
    coder: QueryCoder, proposals: Proposals, points_seen: torch.Tensor
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """A row for each proposal, and how many of the rows are boxes: none, if `points_seen` is 0."""
    total = len(proposals.score)
    given = tuple(each.contiguous() for each in proposals)
    tile = triton.next_power_of_2(total)
    geometry = tuple(map(float, (*coder.origin, *coder.cell_size)))
    centers = proposals.score.new_empty(2, total, dtype=torch.float32)
    ranked = centers.new_empty(total, dtype=torch.int32)
    passing = centers.new_empty(1, dtype=torch.int32)  # how many scores are above the threshold
    boxes = {
        "boxes": centers.new_empty(total, 9),
        "scores": centers.new_empty(total),
        "labels": proposals.label_pred.new_empty(total),
        "proposals": proposals.proposal.new_empty(total),
        "margins": centers.new_empty(total),
    }
    _sort_proposals[(triton.cdiv(total, SORT_BLOCK),)](
        given, points_seen, ranked, centers, passing, geometry, float(coder.score_threshold), coder.nms_classes, total,
        tile, SORT_BLOCK,
    )  # fmt: skip
    kept, counts = suppress(centers[None], passing, [coder.nms_radius], total)
    _decode_kept[(1,)](given, ranked, kept, *boxes.values(), geometry, total, tile)
    return boxes, counts[0]
