"""A strided convolution of an image's few channels, as a convolution of stride 1 on blocks of pixels.

Tensor cores read eight channels at a time, so a stem on three of them mostly multiplies padding. Each block of
stride x stride pixels becomes one pixel of many channels. Exact up to rounding, for finite inputs.
"""

import numpy as np
import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, constant_weights, nodes_of

MOST_CHANNELS = 4


def space_to_depth(graph: gs.Graph) -> int:
    return sum(_rewrite(graph, node) for node in nodes_of(graph, "Conv"))


def _rewrite(graph: gs.Graph, conv: gs.Node) -> bool:
    weights = constant_weights(conv)
    if weights is None or not _is_strided_stem(conv, weights[0]):
        return False
    weight = weights[0]
    image = conv.inputs[0]
    stride = conv.attrs["strides"][0]
    in_size = (image.shape or ())[2:]
    out_size = (conv.outputs[0].shape or ())[2:]
    if len(in_size) != 2 or len(out_size) != 2 or not all(isinstance(side, int) for side in (*in_size, *out_size)):
        return False
    if any(side % stride for side in in_size):
        return False

    # Zeros around the kernel make it begin and end on the borders of blocks.
    pads = np.array(conv.attrs.get("pads", [0] * 4)[:2])
    before = -pads % stride
    after = -(before + weight.shape[2:]) % stride
    weight = np.pad(weight, [(0, 0), (0, 0), *zip(before, after, strict=True)])

    # From here on, sizes are in blocks.
    kernel = np.array(weight.shape[2:]) // stride
    pads_before = (pads + before) // stride
    pads_after = np.array(out_size) + kernel - 1 - pads_before - np.array(in_size) // stride
    if (pads_after < 0).any():
        return False
    # SpaceToDepth orders its channels by the row in the block, the column in the block, and the old channel.
    blocks = weight.reshape(len(weight), -1, kernel[0], stride, kernel[1], stride).transpose(0, 3, 5, 1, 2, 4)

    conv.inputs[0] = add_node(graph, "SpaceToDepth", f"{conv.name}/blocks", [image], blocksize=stride)
    conv.inputs[1] = gs.Constant(f"{conv.name}/block_weight", blocks.reshape(len(weight), -1, *kernel))
    conv.attrs |= {"strides": [1, 1], "kernel_shape": kernel.tolist()}
    conv.attrs["pads"] = [*pads_before.tolist(), *pads_after.tolist()]
    return True


def _is_strided_stem(conv: gs.Node, weight: np.ndarray) -> bool:
    strides = list(conv.attrs.get("strides", ()))
    is_plain = conv.attrs.get("group", 1) == 1 and conv.attrs.get("auto_pad", "NOTSET") == "NOTSET"
    is_plain = is_plain and set(conv.attrs.get("dilations", [1])) == {1}
    is_strided = len(strides) == 2 and 1 < strides[0] == strides[1] <= min(weight.shape[2:])
    return is_plain and is_strided and weight.shape[1] <= MOST_CHANNELS
