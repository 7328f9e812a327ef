"""The inverse of a camera's or a pose's matrix, which ONNX lacks, by its cofactors."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

LARGEST_SIDE = 4


def inverse(input: Tensor) -> Any:
    """A singular matrix gives infinities, where PyTorch raises."""
    side = int(input.shape[-1])
    if not 0 < side <= LARGEST_SIDE:
        return NotImplemented
    if side == 1:
        return input.reciprocal()
    # Rows of the same size keep the products within float32's range, and fp16's.
    scales = input.abs().amax(dim=-1, keepdim=True)
    matrix = input / scales
    places, signs = _cofactor_terms(side)
    picked = matrix.flatten(-2).index_select(-1, torch.tensor(places))
    factors = picked.unflatten(-1, (side, side, -1, side - 1))  # row, column, term, factor
    terms = math.prod(factors.unbind(-1), start=torch.tensor(signs).view(side, side, -1))
    cofactors = terms.sum(dim=-1)
    determinant = (matrix[..., :1, :] * cofactors[..., :1, :]).sum(dim=-1, keepdim=True)
    return (cofactors / (determinant * scales)).transpose(-1, -2)


def _cofactor_terms(side: int) -> tuple[list[int], list[float]]:
    """Leibniz's formula for each entry's cofactor: the places of each term's factors, and the term's sign."""
    places, signs = [], []
    for row, column in itertools.product(range(side), repeat=2):
        for columns in itertools.permutations(range(side)):
            if columns[row] != column:
                continue
            places += [other * side + columns[other] for other in range(side) if other != row]
            swaps = sum(first > second for first, second in itertools.combinations(columns, 2))
            signs.append(-1.0 if swaps % 2 else 1.0)
    return places, signs
