"""Gathering rows on the GPU, for dense canvases."""

from __future__ import annotations

import torch
import triton
import triton.language as tl


@triton.jit
def _chosen_rows(
    rows: tl.tensor, choices: tl.tensor, is_asked: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    choice = tl.load(choices, is_asked, other=-1)
    return tl.load(rows + choice * WIDTH + column, (choice >= 0) & (choice < present) & (column < WIDTH), other=0.0)


@triton.jit(do_not_specialize=["total", "present"])
def _gather_rows(
    rows: tl.tensor, choices: tl.tensor, result: tl.tensor, total: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    values = _chosen_rows(rows, choices + index * CHOICES, index < total, present, WIDTH, COLUMNS)
    if CHOICES == 2:
        seconds = _chosen_rows(rows, choices + index * CHOICES + 1, index < total, present, WIDTH, COLUMNS)
        values = tl.interleave(values, seconds)
    column = tl.arange(0, COLUMNS * CHOICES)[None, :]
    tl.store(result + index * (WIDTH * CHOICES) + column, values, (index < total) & (column < WIDTH * CHOICES))


def gather_rows(rows: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """rows[choices], with zeros for -1. Every element is written, so nothing of an earlier frame remains.

    `choices` is [N], or [N, 2]. The two rows of a pair then alternate in memory.
    """
    total, *pair = choices.shape
    width = rows.shape[1]
    columns = triton.next_power_of_2(width)
    block = max(4096 // columns, 1)
    result = rows.new_empty(total, width, *pair)
    _gather_rows[(triton.cdiv(total, block),)](
        rows.contiguous(), choices, result, total, len(rows), width, columns, 2 if pair else 1, block
    )
    return result.movedim(1, -1)
