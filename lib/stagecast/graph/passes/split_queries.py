"""Attention of many queries, as two attentions of fewer queries on the same keys.

From 768 queries on, TensorRT-RTX 1.5 chooses a kernel that is over twice as slow for heads of 64 channels. No query
reads another, so this is exact.
"""

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, is_private, nodes_of, producer, remove_node

FEWEST_QUERIES = 768
PART_QUERIES = 704  # the most whole tiles below that
HEAD_SIZE = 64


def split_queries(graph: gs.Graph) -> int:
    return sum(_rewrite(graph, softmax) for softmax in nodes_of(graph, "Softmax"))


def _rewrite(graph: gs.Graph, softmax: gs.Node) -> bool:
    logits, shares = softmax.inputs[0], softmax.outputs[0]
    scoring = producer(logits, "MatMul")
    if scoring is None or not is_private(graph, logits) or not is_private(graph, shares):
        return False
    mixing = shares.outputs[0]
    if mixing.op != "MatMul" or mixing.inputs[0] is not shares or softmax.attrs.get("axis", -1) not in (-1, 3):
        return False
    queries, keys = scoring.inputs
    values = mixing.inputs[1]
    if not all(len(each.shape or ()) == 4 for each in (queries, keys, values)):
        return False
    *_, count, head_size = queries.shape
    if head_size != HEAD_SIZE or not isinstance(count, int):
        return False
    if not FEWEST_QUERIES <= count <= 2 * PART_QUERIES:
        return False

    result = mixing.outputs[0]
    for node in (scoring, softmax, mixing):
        remove_node(node)
    sizes = [PART_QUERIES, count - PART_QUERIES]
    parts = add_node(graph, "Split", f"{scoring.name}/queries", [queries, sizes], len(sizes), axis=2)
    results = []
    for part in parts:
        part_logits = add_node(graph, "MatMul", f"{scoring.name}/part", [part, keys])
        part_shares = add_node(graph, "Softmax", f"{softmax.name}/part", [part_logits], axis=-1)
        results.append(add_node(graph, "MatMul", f"{mixing.name}/part", [part_shares, values]))
    add_node(graph, "Concat", f"{mixing.name}/join", results, [result], axis=2)
    return True
