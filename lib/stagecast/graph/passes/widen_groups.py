"""A convolution in narrow groups, as in ResNeXt, as one in fewer and wider groups whose weights are mostly zeros.

TensorRT-RTX 1.5 uses tensor cores only from 16 channels in a group, and is two to seven times slower below that.
Depthwise convolutions have a good kernel of their own. Exact up to rounding, for finite inputs.
"""

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import nodes_of

WIDTHS = (32, 16, 48, 64)  # the fastest first


def widen_groups(graph: gs.Graph) -> int:
    return sum(_rewrite(conv) for conv in nodes_of(graph, "Conv"))


def _rewrite(conv: gs.Node) -> bool:
    groups = conv.attrs.get("group", 1)
    weight = conv.inputs[1]
    if groups == 1 or not isinstance(weight, gs.Constant):
        return False
    out_channels, width, *kernel = weight.shape
    if width == 1 or out_channels != groups * width:
        return False
    new_width = next((each for each in WIDTHS if each % width == 0 and out_channels % each == 0), width)
    if new_width == width:
        return False

    joined = new_width // width
    rows = np.arange(out_channels)
    place_in_new_group = rows // width % joined
    blocks = np.zeros((out_channels, joined, width, *kernel), weight.dtype)
    blocks[rows, place_in_new_group] = weight.values
    conv.inputs[1] = gs.Constant(f"{conv.name}/wide_weight", blocks.reshape(out_channels, new_width, *kernel))
    conv.attrs["group"] = groups // joined
    return True
