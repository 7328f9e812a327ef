"""Which cells of a large grid hold a voxel, on the GPU: one bit a cell, and a running count a word.

A voxel's rank, the number of set bits before its own, is its row in ascending order. That needs no sort
and no hash table, and 21 MB for a grid of 85 million cells.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from stagecast.errors import InputError

WORD_BLOCK = 4096


class Occupancy(NamedTuple):
    bits: torch.Tensor
    before: torch.Tensor  # set bits in the earlier words
    total: torch.Tensor

    @classmethod
    def empty(cls, cells: int, device: torch.device) -> Occupancy:
        if cells >= 2**31:
            raise InputError(f"the voxel grid has {cells:,} cells; on a GPU it may have fewer than 2^31.")
        words = triton.cdiv(cells, 32 * WORD_BLOCK) * WORD_BLOCK
        bits = torch.zeros(words, dtype=torch.int32, device=device)
        return cls(bits, torch.empty_like(bits), bits.new_empty(1))

    def rank(self) -> None:
        """Call once every bit is set, and before any rank is read."""
        blocks = len(self.bits) // WORD_BLOCK
        sums = self.bits.new_empty(blocks)
        _sum_blocks[(blocks,)](self.bits, sums, WORD_BLOCK, num_warps=8)
        _scan[(blocks,)](
            self.bits, sums, self.before, self.total, WORD_BLOCK, triton.next_power_of_2(blocks), num_warps=8
        )


@triton.jit
def _popcount(word: tl.tensor) -> tl.tensor:
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return (((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def occupy(bits: tl.tensor, key: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_or(bits + (key >> 5), tl.full(key.shape, 1, tl.int32) << (key & 31), mask, sem="relaxed")


@triton.jit
def rank_of(bits: tl.tensor, before: tl.tensor, key: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """-1 where the cell is empty or masked."""
    word = tl.load(bits + (key >> 5), mask, other=0)
    bit = tl.full(key.shape, 1, tl.int32) << (key & 31)
    occupied = (word & bit) != 0
    return tl.where(occupied, tl.load(before + (key >> 5), occupied, other=0) + _popcount(word & (bit - 1)), -1)


@triton.jit
def _sum_blocks(bits: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0)
    tl.store(sums + block, tl.sum(_popcount(tl.load(bits + block * BLOCK + tl.arange(0, BLOCK)))))


@triton.jit
def _scan(
    bits: tl.tensor, sums: tl.tensor, before: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    earlier = tl.arange(0, BLOCKS)
    start = tl.sum(tl.load(sums + earlier, earlier < block, other=0))
    word = block * BLOCK + tl.arange(0, BLOCK)
    counts = _popcount(tl.load(bits + word))
    tl.store(before + word, start + tl.cumsum(counts, 0) - counts)
    if block == tl.num_programs(0) - 1:
        tl.store(total, start + tl.sum(counts))
