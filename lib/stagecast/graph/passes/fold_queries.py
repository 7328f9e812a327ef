"""Attention of many queries on few keys, with parts of the queries as further heads that share a copy of the keys.

TensorRT-RTX 1.5 does not fuse an attention that has one head, and is slow on many queries in a wide head. The copies
cost little, since the keys are few. No query reads another, so this is exact.
"""

import math

import onnx_graphsurgeon as gs

from stagecast.graph.passes.attention import (
    MANY_QUERIES,
    PART_QUERIES,
    SLOW_HEAD,
    attention_around,
    is_unmasked,
    static_shapes,
)
from stagecast.graph.passes.graph import add_node, nodes_of

MOST_KEYS = PART_QUERIES // 2


def fold_queries(graph: gs.Graph) -> int:
    return sum(_rewrite(graph, softmax) for softmax in nodes_of(graph, "Softmax"))


def _rewrite(graph: gs.Graph, softmax: gs.Node) -> bool:
    chain = attention_around(graph, softmax)
    parts = _part_count(chain) if chain else 0
    if not parts:
        return False
    scoring, mixing = chain[0], chain[-1]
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
    """The fewest equal parts that are short enough. It is 0 where the rewrite does not apply."""
    shapes = static_shapes(chain)
    if not shapes or not is_unmasked(chain):
        return 0
    (_, heads, count, head_size), (*_, key_count), _ = shapes
    is_slow = count >= MANY_QUERIES and (heads == 1 or head_size == SLOW_HEAD)
    if not is_slow or key_count > MOST_KEYS:
        return 0
    fewest = math.ceil(count / PART_QUERIES)
    return next((parts for parts in range(fewest, 2 * fewest) if count % parts == 0), 0)
