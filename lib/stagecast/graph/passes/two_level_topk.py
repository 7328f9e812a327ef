"""A large TopK in two levels.

The k largest values lie in the k blocks with the largest maxima, so one TopK picks those blocks and
another searches them. The values are exact; among equal values another index may be chosen, as
between any two backends.
"""

import math

import onnx_graphsurgeon as gs

from stagecast.graph.passes.graph import add_node, nodes_of, remove_node, values_of

# The two small searches must together read this many times less than the large one.
LEAST_SAVING = 4


def two_level_topk(graph: gs.Graph) -> int:
    rewritten = 0
    for node in nodes_of(graph, "TopK"):
        shape = node.inputs[0].shape
        count = values_of(node.inputs[1])
        if shape is None or count is None or node.attrs.get("axis", -1) not in (-1, len(shape) - 1):
            continue
        if isinstance(shape[-1], int) and (block := _block_size(shape[-1], count.item())):
            _rewrite(graph, node, count.item(), block)
            rewritten += 1
    return rewritten


def _block_size(length: int, count: int) -> int | None:
    """The divisor of `length` that leaves the two searches the least to read."""
    divisors = [size for size in range(2, 4 * math.isqrt(length) + 1) if length % size == 0]
    costs = {size: length // size + count * size for size in divisors if length // size >= count > 0}
    best = min(costs, key=costs.__getitem__, default=None)
    return best if best and costs[best] * LEAST_SAVING <= length else None


def _rewrite(graph: gs.Graph, node: gs.Node, count: int, block: int) -> None:
    source = node.inputs[0]
    values, indices = node.outputs
    leading = [0] * (len(source.shape) - 1)  # Reshape copies an axis given as 0
    largest = node.attrs.get("largest", 1)
    remove_node(node)

    def add(op: str, name: str, *arguments: object, **attributes: object) -> gs.Tensor:
        return add_node(graph, op, f"{node.name}/{name}", *arguments, **attributes)  # type: ignore[arg-type]

    blocks = add("Reshape", "blocks", [source, [*leading, source.shape[-1] // block, block]])
    extremes = add("ReduceMax" if largest else "ReduceMin", "extremes", [blocks, [-1]], keepdims=0)
    _, chosen = add("TopK", "choose", [extremes, [count]], 2, axis=-1, largest=largest)
    offsets = add("Mul", "offsets", [chosen, [block]])
    starts = add("Unsqueeze", "starts", [offsets, [-1]])
    members = add("Add", "members", [starts, list(range(block))])
    positions = add("Reshape", "positions", [members, [*leading, count * block]])
    candidates = add("GatherElements", "candidates", [source, positions], axis=-1)
    places = gs.Variable(f"{node.name}/places")
    add("TopK", "search", [candidates, [count]], [values, places], axis=-1, largest=largest)
    add("GatherElements", "indices", [positions, places], [indices], axis=-1)
