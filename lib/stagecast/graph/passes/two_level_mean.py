"""The mean over a large image, as in squeeze and excitation, as the mean of the means of its tiles.

TensorRT-RTX gives each channel of each image to one block of threads, which then reads the image nearly alone. Pooling
spreads the tiles over the card. Exact up to rounding.
"""

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, values_of

FEWEST_PIXELS = 2048
LONGEST_SIDE = 24  # of a tile


def two_level_mean(graph: gs.Graph) -> int:
    return sum(_rewrite(graph, node) for node in [node for node in graph.nodes if _is_mean_of_image(node)])


def _is_mean_of_image(node: gs.Node) -> bool:
    if node.op not in ("ReduceMean", "GlobalAveragePool") or len(node.inputs[0].shape or ()) != 4:
        return False
    axes = values_of(node.inputs[1]) if len(node.inputs) > 1 else None
    return node.op == "GlobalAveragePool" or (axes is not None and sorted(axes % 4) == [2, 3])


def _rewrite(graph: gs.Graph, mean: gs.Node) -> bool:
    sides = mean.inputs[0].shape[2:]
    if not all(isinstance(side, int) for side in sides) or sides[0] * sides[1] < FEWEST_PIXELS:
        return False
    tile = [_tile_side(side) for side in sides]
    if min(tile) == 1:
        return False
    mean.inputs[0] = add_node(
        graph, "AveragePool", f"{mean.name}/tiles", mean.inputs[:1], kernel_shape=tile, strides=tile
    )
    return True


def _tile_side(side: int) -> int:
    """At least two tiles: release 1.5 fails to run a pooling over the whole image."""
    return max((size for size in range(1, min(LONGEST_SIDE, side // 2) + 1) if side % size == 0), default=1)
