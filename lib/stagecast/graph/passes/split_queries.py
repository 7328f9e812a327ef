"""Attention of many queries, as several attentions of fewer queries on the same keys.

From 768 queries on, TensorRT-RTX 1.5 may choose another kernel for heads of 33 to 64 channels. Its results are wrong
if a mask is added to the logits, and for heads of 64 channels it is over twice as slow. No query reads another, so this
is exact.
"""

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, is_private, nodes_of, producer, remove_node

FEWEST_QUERIES = 768
PART_QUERIES = 704  # the most whole tiles below that
WRONG_HEADS = range(33, 65)  # wider ones get that kernel for the parts too
SLOW_HEAD = 64
MOST_QUERIES_FOR_SPEED = 2 * PART_QUERIES  # more parts have not been shown to be faster
QUERY_AXIS = -2
ELEMENTWISE_OPS = ("Add", "Where", "Mul", "Div")  # masks, biases and scales
MOST_STEPS = 4  # from the product to the Softmax


def split_queries(graph: gs.Graph) -> int:
    """Returns how many attentions the graph has gained."""
    return sum(_rewrite(graph, softmax) for softmax in nodes_of(graph, "Softmax"))


def _rewrite(graph: gs.Graph, softmax: gs.Node) -> int:
    chain = _attention_around(graph, softmax)
    if not chain or not _needs_splitting(chain):
        return 0
    scoring, mixing = chain[0], chain[-1]
    count = scoring.inputs[0].shape[QUERY_AXIS]
    inner = {node.outputs[0].name for node in chain}
    masks = [each for node in chain if node.op in ELEMENTWISE_OPS for each in node.inputs if each.name not in inner]
    if any(_query_rows(mask) not in (1, count) for mask in masks):
        return 0

    result = mixing.outputs[0]
    parts: list[gs.Tensor] = []
    for node in chain:
        operands = [
            parts if tensor.name in inner else _parts_of_input(graph, node, slot, count)
            for slot, tensor in enumerate(node.inputs)
        ]
        parts = [
            add_node(graph, node.op, f"{node.name}/part", each, **node.attrs) for each in zip(*operands, strict=True)
        ]
    for node in chain:
        remove_node(node)
    add_node(graph, "Concat", f"{mixing.name}/join", parts, [result], axis=QUERY_AXIS)
    return len(parts) - 1


def _needs_splitting(chain: list[gs.Node]) -> bool:
    *_, count, head_size = chain[0].inputs[0].shape
    if not isinstance(count, int) or count < FEWEST_QUERIES:
        return False
    would_be_wrong = head_size in WRONG_HEADS and any(node.op == "Add" for node in chain)
    would_be_slow = head_size == SLOW_HEAD and count <= MOST_QUERIES_FOR_SPEED
    return bool(would_be_wrong or would_be_slow)


def _parts_of_input(graph: gs.Graph, node: gs.Node, slot: int, count: int) -> list[gs.Tensor]:
    """The queries, and a mask with a row for each, are cut. Every part gets the whole of any other input."""
    tensor = node.inputs[slot]
    starts = range(0, count, PART_QUERIES)
    is_by_query = _query_rows(tensor) == count if node.op in ELEMENTWISE_OPS else slot == 0
    if not is_by_query:
        return [tensor] * len(starts)
    return [
        add_node(graph, "Slice", f"{node.name}/queries", [tensor, [start], [start + PART_QUERIES], [QUERY_AXIS]])
        for start in starts
    ]


def _attention_around(graph: gs.Graph, softmax: gs.Node) -> list[gs.Node]:
    """The nodes from the product of queries and keys to the product with the values, if nothing else reads them."""
    shares = softmax.outputs[0]
    if softmax.attrs.get("axis", -1) not in (-1, 3) or not is_private(graph, shares):
        return []
    mixing = shares.outputs[0]
    scoring = _logits_path(graph, softmax.inputs[0])
    if mixing.op != "MatMul" or mixing.inputs[0] is not shares or not scoring:
        return []
    if any(len(each.shape or ()) != 4 for each in (*scoring[0].inputs, *mixing.inputs)):
        return []
    return [*scoring, softmax, mixing]


def _logits_path(graph: gs.Graph, logits: gs.Tensor, steps_left: int = MOST_STEPS) -> list[gs.Node]:
    """The MatMul that these logits come from, and the elementwise nodes after it."""
    if not is_private(graph, logits):
        return []
    if product := producer(logits, "MatMul"):
        return [product]
    step = producer(logits, *ELEMENTWISE_OPS) if steps_left else None
    for operand in step.inputs if step else ():
        if path := _logits_path(graph, operand, steps_left - 1):
            return [*path, step]
    return []


def _query_rows(mask: gs.Tensor) -> int | str | None:
    """The mask's size along the queries, which is 1 where it is broadcast."""
    if mask.shape is None:
        return None
    return mask.shape[QUERY_AXIS] if len(mask.shape) > 1 else 1
