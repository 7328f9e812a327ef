"""Finding an attention's nodes: a product of queries and keys, any scales and masks, a Softmax, and a product."""

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import is_private, producer, values_of

ELEMENTWISE_OPS = ("Add", "Sub", "Where", "Mul", "Div")  # masks, biases and scales
PASSING_OPS = ("Reshape", "Cast")
MOST_STEPS = 8  # from the product to the Softmax, so that the search does not follow a residual stream

# From so many queries on, TensorRT-RTX 1.5 may choose a kernel that is over twice as slow for heads of this size.
MANY_QUERIES = 768
SLOW_HEAD = 64
PART_QUERIES = 704  # the most whole tiles below that


def logits_path(logits: gs.Tensor, steps_left: int = MOST_STEPS) -> list[gs.Node]:
    """The product of queries and keys that a tensor comes from, and the nodes after it. Empty if there is none."""
    if product := producer(logits, "MatMul", "Einsum"):
        is_linear_layer = any(isinstance(each, gs.Constant) for each in product.inputs)
        return [] if is_linear_layer else [product]
    step = producer(logits, *ELEMENTWISE_OPS, *PASSING_OPS) if steps_left else None
    for operand in step.inputs if step else ():
        if path := logits_path(operand, steps_left - 1):
            return [*path, step]
    return []


def attention_around(graph: gs.Graph, softmax: gs.Node) -> list[gs.Node]:
    """The nodes from the first product to the second, if they work on four axes and nothing else reads them."""
    path = logits_path(softmax.inputs[0])
    if not path or path[0].op != "MatMul" or softmax.attrs.get("axis", -1) not in (-1, 3):
        return []
    if any(node.op in PASSING_OPS or not is_private(graph, node.outputs[0]) for node in (*path, softmax)):
        return []
    shares = softmax.outputs[0]
    mixing = shares.outputs[0]
    if mixing.op != "MatMul" or mixing.inputs[0] is not shares:
        return []
    if any(len(each.shape or ()) != 4 for each in (*path[0].inputs, *mixing.inputs)):
        return []
    return [*path, softmax, mixing]


def static_shapes(chain: list[gs.Node]) -> list[list[int]]:
    """Of an attention's queries, transposed keys and values. Empty if a size is dynamic, or a head is broadcast."""
    shapes = [list(each.shape) for each in (*chain[0].inputs, chain[-1].inputs[1])]
    is_static = all(isinstance(size, int) for shape in shapes for size in shape)
    is_broadcast = any(shape[:2] != shapes[0][:2] for shape in shapes)
    return shapes if is_static and not is_broadcast else []


def is_unmasked(chain: list[gs.Node]) -> bool:
    """Whether only constant, positive factors lie between an attention's first product and its Softmax."""
    return all(map(_is_scale, chain[1:-2]))


def _is_scale(node: gs.Node) -> bool:
    factor = values_of(node.inputs[1])
    return node.op in ("Mul", "Div") and factor is not None and factor.size == 1 and factor.item() > 0
