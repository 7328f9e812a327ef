"""Graph inputs and outputs in channels-last order, which is how tensor cores hold images anyway.

The border's shape becomes [N, ..., C] and a Transpose stands inside it, which TensorRT absorbs.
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
    for border in [tensor for tensor in (*graph.inputs, *graph.outputs) if tensor.name in names]:
        rank = len(border.shape)
        if rank < 3:
            raise DeclarationError(f"channels_last names '{border.name}', which has only {rank} axes.")
        inner = gs.Variable(f"{border.name}/channels_first", border.dtype, border.shape)
        border.shape = [border.shape[axis] for axis in to_channels_last(rank)]
        replace_reads(border, inner)
        name = f"{border.name}/layout"
        if border.inputs:
            replace_write(border, inner)
            add_node(graph, "Transpose", name, [inner], [border], perm=to_channels_last(rank))
        else:
            add_node(graph, "Transpose", name, [border], [inner], perm=to_channels_first(rank))
