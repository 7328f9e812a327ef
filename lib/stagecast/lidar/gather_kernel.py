"""Gathering rows on the GPU, for dense canvases."""

from __future__ import annotations

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["total", "present"])
def _gather_rows(
    rows: tl.tensor, choices: tl.tensor, result: tl.tensor, total: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    choice = tl.load(choices + index, index < total, other=-1)
    values = tl.load(rows + choice * WIDTH + column, (choice >= 0) & (choice < present) & (column < WIDTH), other=0.0)
    tl.store(result + index * WIDTH + column, values, (index < total) & (column < WIDTH))


def gather_rows(rows: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """rows[choices], with zeros for -1. Every element is written, so nothing of an earlier frame remains."""
    total = len(choices)
    width = rows.shape[1]
    columns = triton.next_power_of_2(width)
    block = max(4096 // columns, 1)
    result = rows.new_empty(total, width)
    _gather_rows[(triton.cdiv(total, block),)](
        rows.contiguous(), choices, result, total, len(rows), width, columns, block
    )
    return result
