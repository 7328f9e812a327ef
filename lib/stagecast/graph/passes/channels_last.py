"""Graph inputs and outputs in channels-last order, which is how tensor cores hold images anyway.

The tensor's shape becomes [N, ..., C], with a Transpose inside the graph, which TensorRT absorbs.
"""

from collections.abc import Collection

import onnx_graphsurgeon as gs

from stagecast.errors import DeclarationError
from stagecast.graph.passes.graph import add_node, replace_reads, replace_write


def to_channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def to_channels_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def channels_last(graph: gs.Graph, names: Collection[str]) -> None:
    named = [tensor for tensor in (*graph.inputs, *graph.outputs) if tensor.name in names]
    for outer in named:
        rank = len(outer.shape)
        if rank < 3:
            raise DeclarationError(f"channels_last names '{outer.name}', which has only {rank} axes.")
        inner = gs.Variable(f"{outer.name}/channels_first", outer.dtype, outer.shape)
        outer.shape = [outer.shape[axis] for axis in to_channels_last(rank)]
        replace_reads(outer, inner)
        name = f"{outer.name}/layout"
        if outer.inputs:  # a node writes it, so it is an output
            replace_write(outer, inner)
            add_node(graph, "Transpose", name, [inner], [outer], perm=to_channels_last(rank))
        else:
            add_node(graph, "Transpose", name, [outer], [inner], perm=to_channels_first(rank))
