"""The order in which rewrites run on an exported graph."""

from collections import Counter
from collections.abc import Callable, Sequence

import onnx_graphsurgeon as gs

from stagecast.graph.passes.erf_as_sigmoid import erf_as_sigmoid
from stagecast.graph.passes.fold_batchnorm import fold_batchnorm
from stagecast.graph.passes.fold_constants import fold_constants, fold_weights
from stagecast.graph.passes.fold_queries import fold_queries
from stagecast.graph.passes.graph import has_subgraph, refresh
from stagecast.graph.passes.hoist_maximum import hoist_maximum
from stagecast.graph.passes.merge_convolutions import merge_convolutions
from stagecast.graph.passes.merge_linear_layers import merge_linear_layers
from stagecast.graph.passes.multiply_before_gather import multiply_before_gather
from stagecast.graph.passes.narrow_inputs import cast_bytes_first, narrow_inputs
from stagecast.graph.passes.patches_as_rows import patches_as_rows
from stagecast.graph.passes.remove_idle_masks import remove_idle_masks
from stagecast.graph.passes.remove_redundant import remove_redundant
from stagecast.graph.passes.reshape_before_transpose import reshape_before_transpose
from stagecast.graph.passes.space_to_depth import space_to_depth
from stagecast.graph.passes.split_broadcast_matmul import split_broadcast_matmul
from stagecast.graph.passes.split_keys import split_keys
from stagecast.graph.passes.split_long_sums import split_long_sums
from stagecast.graph.passes.split_queries import split_queries
from stagecast.graph.passes.two_level_mean import two_level_mean
from stagecast.graph.passes.two_level_topk import two_level_topk
from stagecast.graph.passes.unroll_maximum import unroll_maximum
from stagecast.graph.passes.widen_groups import widen_groups
from stagecast.graph.passes.widen_in_convolution import widen_in_convolution

Rewrite = Callable[[gs.Graph], int]

# These always run.
FOLDING: tuple[Rewrite, ...] = (
    remove_idle_masks,
    remove_redundant,
    fold_weights,
    fold_batchnorm,
    narrow_inputs,
    cast_bytes_first,
    remove_redundant,
)
# `onnx.rewrites: false` turns these off.
SPEED: tuple[Rewrite, ...] = (
    reshape_before_transpose,
    fold_constants,
    merge_convolutions,
    two_level_topk,
    split_broadcast_matmul,
    hoist_maximum,
    unroll_maximum,
    remove_redundant,
)
# These are for fp16 and bf16 alone: they would move the places at which 8-bit layers are quantized.
FOR_HALF_PRECISION: tuple[Rewrite, ...] = (
    merge_linear_layers,
    multiply_before_gather,
    space_to_depth,
    patches_as_rows,
    split_long_sums,
    fold_queries,
    split_queries,
    two_level_mean,
    widen_groups,
    widen_in_convolution,
)
# Tensor cores always sum bf16 products in fp32, so there parts would only add roundings and time.
FOR_BF16 = tuple(rewrite for rewrite in FOR_HALF_PRECISION if rewrite is not split_long_sums)
# These come after the precision pass, so that they leave its islands of fp32 alone.
AFTER_RETYPING: tuple[Rewrite, ...] = (erf_as_sigmoid, split_keys)


def apply_rewrites(graph: gs.Graph, rewrites: Sequence[Rewrite]) -> Counter[str]:
    """Run them in order, and return how often each fired. A graph with a subgraph is left as it is."""
    fired: Counter[str] = Counter()
    # A subgraph reads the outer tensors by name, unseen by the checks for other readers.
    if any(map(has_subgraph, graph.nodes)):
        return fired
    for rewrite in rewrites:
        if count := rewrite(graph):
            fired[rewrite.__name__] += count
            refresh(graph)
    return fired
