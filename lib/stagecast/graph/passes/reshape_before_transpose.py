"""Tokens [B, N, C] to a map [B, C, H, W], by way of [B, H, W, C] and not of [B, C, N].

Convolutions run with the channels last, so TensorRT then sees that nothing has to move. In the other order it copies
the tensor slowly, and TensorRT-RTX 1.5 sometimes copies it wrongly. This is exact.
"""

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, nodes_of, producer, values_of

TO_CHANNELS_LAST = [0, 2, 3, 1]
TO_CHANNELS_FIRST = [0, 3, 1, 2]


def reshape_before_transpose(graph: gs.Graph) -> int:
    return sum(_rewrite(graph, reshape) for reshape in nodes_of(graph, "Reshape"))


def _rewrite(graph: gs.Graph, reshape: gs.Node) -> bool:
    transposed, sizes = reshape.inputs
    transpose = producer(transposed, "Transpose")
    if transpose is None or list(transpose.attrs.get("perm", ())) != [0, 2, 1]:
        return False
    tokens, feature_map = transpose.inputs[0], reshape.outputs[0]
    if not _only_unfolds_tokens(tokens, feature_map):
        return False
    known_sizes = values_of(sizes)
    if known_sizes is not None and 0 in known_sizes[1:]:  # it stands for the size that the input has in that place
        return False

    moved_sizes = add_node(graph, "Gather", f"{reshape.name}/sizes", [sizes, TO_CHANNELS_LAST])
    shape = [feature_map.shape[axis] for axis in TO_CHANNELS_LAST]
    pixels = gs.Variable(f"{feature_map.name}/pixels", tokens.dtype, shape)
    reshape.inputs = [tokens, moved_sizes]
    reshape.outputs = [pixels]
    add_node(graph, "Transpose", f"{reshape.name}/channels_first", [pixels], [feature_map], perm=TO_CHANNELS_FIRST)
    return True


def _only_unfolds_tokens(tokens: gs.Tensor, feature_map: gs.Tensor) -> bool:
    if len(tokens.shape or ()) != 3 or len(feature_map.shape or ()) != 4:
        return False
    batch, _, channels = tokens.shape
    return bool(batch and channels) and list(feature_map.shape[:2]) == [batch, channels]
