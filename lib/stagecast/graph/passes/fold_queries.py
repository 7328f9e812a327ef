"""Attention of many queries on few keys, with parts of the queries as further heads that share a copy of the keys.

TensorRT-RTX 1.5 does not fuse an attention that has one head, and is slow on many queries in a wide head. The copies
cost little, since the keys are few. No query reads another, so this is exact.
"""

import onnx_graphsurgeon as gs

from stagecast.graph.passes.attention import MANY_QUERIES, PART_QUERIES, SLOW_HEAD, equal_parts, plain_attentions
from stagecast.graph.passes.graph import add_node

MOST_KEYS = PART_QUERIES // 2


def fold_queries(graph: gs.Graph) -> int:
    return sum(_rewrite(graph, chain) for chain in plain_attentions(graph))


def _rewrite(graph: gs.Graph, chain: list[gs.Node]) -> bool:
    parts = _part_count(chain)
    if not parts:
        return False
    scoring, *_, softmax, mixing = chain
    queries, transposed_keys = scoring.inputs
    values = mixing.inputs[1]
    result = mixing.outputs[0]
    batch, heads, count, head_size = queries.shape

    def repeated(tensor: gs.Tensor, shape: list[int]) -> gs.Tensor:
        one_head = add_node(graph, "Reshape", f"{softmax.name}/one_head", [tensor, [batch * heads, 1, *shape]])
        return add_node(graph, "Expand", f"{softmax.name}/copies", [one_head, [1, parts, 1, 1]])

    # The keys are copied as they lie in memory, and transposed again afterwards.
    keys = add_node(graph, "Transpose", f"{scoring.name}/keys", [transposed_keys], perm=[0, 1, 3, 2])
    keys = repeated(keys, [-1, head_size])
    folded_shape = [batch * heads, parts, count // parts, head_size]
    scoring.inputs = [
        add_node(graph, "Reshape", f"{scoring.name}/folded", [queries, folded_shape]),
        add_node(graph, "Transpose", f"{scoring.name}/transposed", [keys], perm=[0, 1, 3, 2]),
    ]
    mixing.inputs[1] = repeated(values, list(values.shape[2:]))
    mixing.outputs = [gs.Variable(f"{result.name}/folded")]
    for node in chain:
        node.outputs[0].shape = None
    add_node(graph, "Reshape", f"{mixing.name}/unfolded", [mixing.outputs[0], [batch, heads, count, -1]], [result])
    return True


def _part_count(chain: list[gs.Node]) -> int:
    """It is 0 where the rewrite does not apply."""
    queries, transposed_keys = chain[0].inputs
    _, heads, count, head_size = queries.shape
    is_slow = count >= MANY_QUERIES and (heads == 1 or head_size == SLOW_HEAD)
    if not is_slow or transposed_keys.shape[-1] > MOST_KEYS:
        return 0
    return equal_parts(count, PART_QUERIES, excess=2)
