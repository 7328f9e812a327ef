"""The mean over a large image, as in squeeze and excitation, as the mean of the means of its tiles.

TensorRT-RTX gives each channel of each image to one block of threads, which then reads the image nearly alone. Pooling
spreads the tiles over the card. Exact up to rounding.
"""

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, nodes_of, values_of

FEWEST_PIXELS = 2048
LARGEST_TILE = (8, 22)  # release 1.5 has crashed on a pooling window of 128 x 352


def two_level_mean(graph: gs.Graph) -> int:
    means = nodes_of(graph, "ReduceMean", "GlobalAveragePool")
    return sum(_rewrite(graph, node) for node in means if _is_mean_of_image(node))


def _is_mean_of_image(node: gs.Node) -> bool:
    if len(node.inputs[0].shape or ()) != 4:
        return False
    if node.op == "GlobalAveragePool":
        return True
    axes = values_of(node.inputs[1]) if len(node.inputs) > 1 else None
    return axes is not None and sorted(axes % 4) == [2, 3]


def _rewrite(graph: gs.Graph, mean: gs.Node) -> bool:
    sides = mean.inputs[0].shape[2:]
    if not all(isinstance(side, int) for side in sides) or sides[0] * sides[1] < FEWEST_PIXELS:
        return False
    tile = [_largest_divisor(side, most) for side, most in zip(sides, LARGEST_TILE, strict=True)]
    if min(tile) == 1:
        return False
    mean.inputs[0] = add_node(
        graph, "AveragePool", f"{mean.name}/tiles", mean.inputs[:1], kernel_shape=tile, strides=tile
    )
    return True


def _largest_divisor(side: int, most: int) -> int:
    return max(size for size in range(1, most + 1) if side % size == 0)
