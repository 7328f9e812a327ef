"""A convolution in narrow groups, as in ResNeXt, as one in fewer and wider groups whose weights are mostly zeros.

TensorRT-RTX 1.5 is fastest with 32 channels in a group. With 4 or 8 it uses no tensor cores, and takes up to seven
times as long. Joining gains nothing at other widths. Exact up to rounding, for finite inputs.
"""

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import nodes_of

NARROW_WIDTHS = (4, 8, 16)
NEW_WIDTHS = (32, 16)  # the faster first


def widen_groups(graph: gs.Graph) -> int:
    return sum(_rewrite(conv) for conv in nodes_of(graph, "Conv"))


def _rewrite(conv: gs.Node) -> bool:
    groups = conv.attrs.get("group", 1)
    weight = conv.inputs[1]
    if groups == 1 or not isinstance(weight, gs.Constant):
        return False
    out_channels, width, *kernel = weight.shape
    if width not in NARROW_WIDTHS or out_channels != groups * width:
        return False
    new_width = next((each for each in NEW_WIDTHS if out_channels % each == 0), width)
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
