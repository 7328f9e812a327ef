"""Greedy circle NMS on the GPU, with fixed shapes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl


@triton.jit
def _suppress(
    centers: tl.tensor, candidates: tl.tensor, kept: tl.tensor, count: tl.tensor, reach: tl.tensor, TOTAL: tl.constexpr,
    TILE: tl.constexpr, MOST: tl.constexpr, MOST_TILE: tl.constexpr,
) -> None:  # fmt: skip
    index, slot = tl.arange(0, TILE), tl.arange(0, MOST_TILE)
    alive = index < tl.minimum(tl.load(candidates), TOTAL)
    xs, ys = tl.load(centers + index, alive, other=0.0), tl.load(centers + TOTAL + index, alive, other=0.0)
    winners = tl.zeros((MOST_TILE,), tl.int32)
    found = 0
    winner = tl.min(tl.where(alive, index, TILE))
    while (winner < TILE) & (found < MOST):
        winners = tl.where(slot == found, winner, winners)
        found += 1
        gap_x, gap_y = xs - tl.load(centers + winner), ys - tl.load(centers + TOTAL + winner)
        alive &= (index > winner) & ~(gap_x * gap_x + gap_y * gap_y <= reach)
        winner = tl.min(tl.where(alive, index, TILE))
    tl.store(kept + slot, winners, slot < MOST)
    tl.store(count, found)


def suppress(
    centers: torch.Tensor, candidates: torch.Tensor, radius: float, most: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """`most` positions, and how many of them are kept boxes; the others are 0.

    `centers` is [2, N], by falling score, and its first `candidates` take part. A radius of 0 keeps all.
    """
    total, tile = centers.shape[1], triton.next_power_of_2
    kept, count = (centers.new_empty(shape, dtype=torch.int32) for shape in ((most,), ()))
    _suppress[(1,)](
        centers.contiguous(),
        candidates,
        kept,
        count,
        float(radius**2 or -1),
        total,
        tile(total),
        most,
        tile(most),
        num_warps=1 if total <= 256 else 4,
    )
    return kept, count
