"""Finding an attention's nodes: a product of queries and keys, any scales and masks, a Softmax, and a product."""

import math

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import is_private, nodes_of, producer, values_of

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


def plain_attentions(graph: gs.Graph) -> list[list[gs.Node]]:
    """The nodes of each attention that has fixed sizes, no head that is broadcast, and no mask."""
    chains = (attention_around(graph, softmax) for softmax in nodes_of(graph, "Softmax"))
    return [chain for chain in chains if chain and _has_fixed_heads(chain) and all(map(_is_scale, chain[1:-2]))]


def equal_parts(count: int, longest: int, excess: int) -> int:
    """The fewest equal parts of at most `longest`; or 0, if that takes `excess` times as many as unequal parts do."""
    fewest = math.ceil(count / longest)
    return next((parts for parts in range(fewest, excess * fewest) if count % parts == 0), 0)


def attention_shares(softmax: gs.Node) -> list[gs.Tensor]:
    """The result of an attention's Softmax, and its reshaped and cast forms. Empty for any other Softmax."""
    return _passed_on(softmax.outputs[0]) if logits_path(softmax.inputs[0]) else []


def _passed_on(tensor: gs.Tensor) -> list[gs.Tensor]:
    results = [reader.outputs[0] for reader in tensor.outputs if reader.op in PASSING_OPS]
    return [tensor, *(each for result in results for each in _passed_on(result))]


def _has_fixed_heads(chain: list[gs.Node]) -> bool:
    shapes = [list(each.shape) for each in (*chain[0].inputs, chain[-1].inputs[1])]
    is_static = all(isinstance(size, int) for shape in shapes for size in shape)
    return is_static and all(shape[:2] == shapes[0][:2] for shape in shapes)


def _is_scale(node: gs.Node) -> bool:
    factor = values_of(node.inputs[1])
    return node.op in ("Mul", "Div") and factor is not None and factor.size == 1 and factor.item() > 0
