"""Attention of few queries on very many keys, as attentions on parts of the keys whose results are then weighed.

A fused attention reads all keys in turn for each tile of queries, so few queries leave most of a large GPU idle. The
parts run at once. Each result must be weighed by its part's sum of exponentials, which a fused attention does not give.
So every part gets one more key, the anchor, whose logit is known: its share of the attention reveals that sum.

Any logit would do in exact arithmetic. In fp16 it must be near the part's largest, or one of the shares underflows.
A first attention therefore finds the mean logit under the attention's own weights. With n keys in a part, the anchor's
share then lies between 1 / (n + 1) and 1 / 2.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stagecast.graph.passes.attention import equal_parts, plain_attentions
from stagecast.graph.passes.graph import add_node, element_type
from stagecast.graph.passes.shrink_attended_values import shrunk

FEWEST_KEYS = 16_384  # an estimate of where two attentions start to beat one; only 32,400 keys have been timed
MOST_PART_KEYS = 4096  # so that the anchor's share is a normal fp16 number
QUERY_TILE, MOST_TILES = 128, 16  # tiles over all heads, each of which is one block of the fused kernel
LARGEST_HEAD = 32
EXTRA_CHANNELS = 8  # two are needed, but a fused attention takes multiples of 8
PART_AXIS, KEY_AXIS, CHANNEL_AXIS = 1, 2, 3


def split_keys(graph: gs.Graph) -> int:
    return sum(_rewrite(graph, chain) for chain in plain_attentions(graph))


def _rewrite(graph: gs.Graph, chain: list[gs.Node]) -> bool:
    parts = _part_count(chain)
    if not parts:
        return False
    scoring, *scales, softmax, mixing = chain
    queries, transposed_keys = scoring.inputs
    values = mixing.inputs[1]
    result = mixing.outputs[0]
    batch, heads, count, head_size = queries.shape
    part_shape = [batch * heads, parts, values.shape[KEY_AXIS] // parts, head_size]

    build = _Builder(graph, softmax.name, scales)
    queries = build("Expand", build("Reshape", queries, [batch * heads, 1, count, head_size]), [1, parts, 1, 1])
    keys = build("Reshape", build.transposed(transposed_keys), part_shape)
    values = build("Reshape", values, part_shape)
    results, log_sums = _attend_with_anchor(build, queries, keys, values, part_shape)
    weighed = build("Mul", results, build("Softmax", log_sums, axis=PART_AXIS))
    total = build.in_fp16(build("ReduceSum", weighed, [PART_AXIS]))
    add_node(graph, "Reshape", f"{softmax.name}/whole", [total, [batch, heads, count, head_size]], [result])
    return True


def _part_count(chain: list[gs.Node]) -> int:
    """It is 0 where the rewrite does not apply."""
    if any(element_type(node.outputs[0]) != onnx.TensorProto.FLOAT16 for node in chain):
        return 0
    batch, heads, count, head_size = chain[0].inputs[0].shape
    _, _, key_count, value_size = chain[-1].inputs[1].shape
    has_few_queries = batch * heads * math.ceil(count / QUERY_TILE) <= MOST_TILES
    if not has_few_queries or key_count < FEWEST_KEYS or not head_size == value_size <= LARGEST_HEAD:
        return 0
    return equal_parts(key_count, MOST_PART_KEYS, excess=4)


class _Builder:
    """Adds nodes under one name. `scales` are the nodes by which the attention scales its logits."""

    def __init__(self, graph: gs.Graph, name: str, scales: Sequence[gs.Node]) -> None:
        self._graph = graph
        self._name = name
        self._scales = scales
        self.in_fp16 = partial(self, "Cast", to=onnx.TensorProto.FLOAT16)
        self.in_fp32 = partial(self, "Cast", to=onnx.TensorProto.FLOAT)
        self.shrunk = partial(shrunk, graph, name)
        self.transposed = partial(self, "Transpose", perm=[0, 1, 3, 2])

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> gs.Tensor:
        return add_node(self._graph, op, f"{self._name}/{op}", inputs, **attributes)

    def scaled(self, products: gs.Tensor) -> gs.Tensor:
        for node in self._scales:
            products = self(node.op, products, node.inputs[1])
        return products

    def attention(self, queries: gs.Tensor, keys: gs.Tensor, values: gs.Tensor) -> gs.Tensor:
        logits = self.scaled(self("MatMul", queries, self.transposed(keys)))
        return self("MatMul", self("Softmax", logits, axis=-1), values)


def _attend_with_anchor(
    build: _Builder, queries: gs.Tensor, keys: gs.Tensor, values: gs.Tensor, part_shape: list[int]
) -> tuple[gs.Tensor, gs.Tensor]:
    """Each part's result, and the logarithm of its sum of exponentials. Both are fp32."""
    *parts, key_count, head_size = part_shape
    anchor_channel, others_channel = head_size, head_size + 1

    def with_anchor(rows: gs.Tensor, marks_others: bool) -> gs.Tensor:
        """The anchor is 1 in its channel, and 0 elsewhere."""
        others, anchor = np.zeros((2, head_size + EXTRA_CHANNELS), np.float16)
        others[others_channel] = marks_others
        anchor[anchor_channel] = 1
        # TensorRT-RTX runs a Pad and an Add in place of these at half the speed.
        extra = build("Expand", others[head_size:], [*parts, key_count, EXTRA_CHANNELS])
        widened = build("Concat", rows, extra, axis=CHANNEL_AXIS)
        return build("Concat", widened, build("Expand", anchor, [*parts, 1, len(anchor)]), axis=KEY_AXIS)

    def channels(tensor: gs.Tensor, start: int, count: int = 1) -> gs.Tensor:
        return build("Slice", tensor, [start], [start + count], [CHANNEL_AXIS])

    anchor_products = _mean_products(build, queries, keys)
    queries = build("Concat", queries, anchor_products, axis=CHANNEL_AXIS)
    queries = build("Pad", queries, [0] * 7 + [EXTRA_CHANNELS - 1])
    attended = build.attention(queries, with_anchor(keys, marks_others=False), with_anchor(values, marks_others=True))

    attended = build.in_fp32(attended)
    anchor_share, others_share = channels(attended, anchor_channel), channels(attended, others_channel)
    results = build("Div", channels(attended, 0, head_size), others_share)
    log_odds = build("Log", build("Div", others_share, anchor_share))
    return results, build("Add", build.in_fp32(build.scaled(anchor_products)), log_odds)


def _mean_products(build: _Builder, queries: gs.Tensor, keys: gs.Tensor) -> gs.Tensor:
    """Each query's product with the mean of a part's keys, under the attention's weights."""
    small_means = build.attention(queries, keys, build.shrunk(keys, 1 / MOST_PART_KEYS))  # no keys then overflow
    terms = build("Mul", build.in_fp32(queries), build.in_fp32(small_means))
    return build.in_fp16(build("Mul", build("ReduceSum", terms, [CHANNEL_AXIS]), np.float32(MOST_PART_KEYS)))
