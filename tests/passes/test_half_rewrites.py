"""The rewrites for half precision: each fires where it should, and changes no result."""

import random

import pytest
import torch
from torch import nn

from stagecast.graph.passes.graph import export_graph, import_graph, nodes_of
from stagecast.graph.passes.rewrites import FOR_HALF_PRECISION, apply_rewrites
from stagecast.graph.precision.convert import convert_precision
from tests.passes.rewriting import rewritten
from tests.support import Function, assert_computes, exported, feeds_of, operators


@pytest.mark.parametrize("seed", range(20))
def test_a_strided_stem_reads_blocks_of_pixels(seed):
    draw = random.Random(seed)
    stride = draw.choice([2, 3, 4])
    kernel = [draw.randint(stride, 7) for _ in range(2)]
    padding = [draw.randint((size - stride + 1) // 2, size - 1) for size in kernel]
    channels = draw.randint(1, 4)
    module = nn.Conv2d(channels, 5, kernel, stride, padding, bias=seed % 2)
    fired, _ = rewritten(module, torch.randn(2, channels, 4 * stride, 5 * stride))
    assert fired["space_to_depth"] == 1


@pytest.mark.parametrize(
    ("conv", "width"),
    [
        (nn.Conv2d(3, 4, 3, 2, 1), 9),
        (nn.Conv2d(3, 4, 3, 1, 1), 8),
        (nn.Conv2d(3, 4, 3, 2, 1, dilation=2), 8),
        (nn.Conv2d(3, 3, 3, 2, 1, groups=3), 8),
        (nn.Conv2d(8, 4, 3, 2, 1), 8),
    ],
)
def test_other_convolutions_keep_their_stride(conv, width):
    assert not rewritten(conv, torch.randn(1, conv.in_channels, 8, width))[0]


@pytest.mark.parametrize(
    ("out_channels", "table_rows", "bias", "fires"),
    [(4, 20, True, 1), (6, 20, False, 1), (8, 20, True, 0), (4, 5, True, 0)],
)
def test_gathered_rows_are_multiplied_first_where_that_writes_no_more(out_channels, table_rows, bias, fires):
    def forward(self, x, table):
        return self.layer(nn.functional.embedding(table, nn.functional.pad(x, (0, 0, 1, 0))).flatten(1))

    module = Function(forward, layer=nn.Linear(9 * 6, out_channels, bias))
    fired, _ = rewritten(module, torch.randn(20, 6), torch.randint(21, (table_rows, 9)), dynamo=True)
    assert fired["multiply_before_gather"] == fires


@pytest.mark.parametrize(
    ("sides", "axes", "fires"),
    [
        ((64, 176), (2, 3), 1),
        ((45, 50), (-1, -2), 1),
        ((47, 50), (2, 3), 0),
        ((8, 22), (2, 3), 0),
        ((64, 64), (1, 2), 0),
    ],
)
def test_the_mean_of_a_large_image_is_taken_over_tiles_first(sides, axes, fires):
    fired, _ = rewritten(Function(lambda self, x: x.mean(axes)), torch.randn(2, 3, *sides))
    assert fired["two_level_mean"] == fires


@pytest.mark.parametrize(
    ("layer", "shape", "fires"),
    [
        (nn.Conv2d(32, 5, 8, 8), (2, 32, 16, 24), 1),
        (nn.Conv2d(256, 5, (2, 4), (2, 4), bias=False), (1, 256, 6, 8), 1),
        (nn.Conv2d(32, 5, 4, 4), (2, 32, 16, 24), 0),
        (nn.Conv2d(32, 5, 8, 8), (2, 32, 17, 24), 0),
        (nn.Conv2d(32, 5, 8, 4), (2, 32, 16, 24), 0),
        (nn.Conv2d(32, 5, 8, 8, padding=4), (2, 32, 16, 24), 0),
        (nn.Conv2d(64, 4, 8, 8, groups=2), (2, 64, 16, 24), 0),
    ],
)
def test_a_convolution_of_few_large_patches_becomes_a_product(layer, shape, fires):
    fired, operators = rewritten(layer, torch.randn(shape))
    assert fired["patches_as_rows"] == operators.count("MatMul") == fires


@pytest.mark.parametrize(("width", "is_read_again", "fires"), [(12, False, 1), (12, True, 0), (3, False, 0)])
def test_tokens_are_widened_after_they_become_a_map(width, is_read_again, fires):
    def forward(self, tokens):
        wide = self.linear(tokens)
        result = self.conv(wide.transpose(1, 2).reshape(2, width, 5, 7))
        return (result, wide) if is_read_again else result

    module = Function(forward, linear=nn.Linear(4, width), conv=nn.Conv2d(width, width, 3, groups=width))
    fired, operators = rewritten(module, torch.randn(2, 35, 4))
    assert fired["widen_in_convolution"] == fires
    assert operators.count("MatMul") == 1 - fires


@pytest.mark.parametrize(
    ("layer", "shape", "parts"),
    [
        (nn.Linear(12544, 3), (2, 12544), 4),
        (nn.Linear(6150, 3, bias=False), (2, 6150), 2),
        (nn.Linear(8200, 3), (2, 3, 8200), 3),
        (nn.Conv2d(1024, 3, 3, stride=2, padding=2, dilation=2), (1, 1024, 5, 4), 3),
        (nn.Conv1d(1000, 3, 7, bias=False), (2, 1000, 9), 2),
        (nn.Linear(6144, 3), (2, 6144), 1),
        (nn.Conv2d(2048, 4, 3, groups=2), (1, 2048, 3, 3), 1),
        (nn.Conv2d(8, 2, 32), (1, 8, 32, 32), 1),
    ],
)
def test_a_long_sum_is_taken_in_parts(layer, shape, parts):
    fired, operators = rewritten(layer, torch.randn(shape))
    assert fired["split_long_sums"] == (parts > 1)
    assert sum(map(operators.count, ("Conv", "Gemm", "MatMul"))) == parts


@pytest.mark.parametrize(("precision", "layers"), [("fp16", 4), ("bf16", 1)])
def test_a_long_sum_stays_whole_in_bf16(precision, layers):
    x = torch.randn(2, 12544)
    converted = convert_precision(exported(nn.Linear(12544, 3), x), precision, [feeds_of(x)], rewrite=True)
    assert operators(converted.model).count("Gemm") == layers


@pytest.mark.parametrize(
    ("channels", "out_channels", "width", "new_width"),
    [
        (64, 64, 4, 32),
        (48, 48, 8, 16),
        (32, 32, 16, 32),
        (96, 96, 12, 12),
        (40, 40, 8, 8),
        (32, 32, 1, 1),
        (32, 8, 4, 4),
    ],
)
def test_narrow_groups_are_joined(channels, out_channels, width, new_width):
    conv = nn.Conv2d(channels, out_channels, (3, 2), stride=2, padding=1, groups=channels // width)
    x = torch.randn(2, channels, 5, 6)
    graph = import_graph(exported(conv, x))
    apply_rewrites(graph, FOR_HALF_PRECISION)
    assert nodes_of(graph, "Conv")[0].inputs[1].shape[1] == new_width
    assert_computes(export_graph(graph), conv, x)


@pytest.mark.parametrize(
    ("widths", "biases", "layers"),
    [
        ((9, 4, 4), (True, True), 1),
        ((9, 4, 3), (False, True), 1),
        ((4, 9, 5), (True, False), 1),
        ((4, 5, 6, 3), (False, False, True), 1),
        ((9, 2, 9), (True, True), 2),  # of low rank on purpose
    ],
)
def test_linear_layers_in_a_row_are_merged_where_that_multiplies_no_more(widths, biases, layers):
    module = nn.Sequential(*map(nn.Linear, widths, widths[1:], biases))
    _, found = rewritten(module, torch.randn(5, widths[0]), dynamo=True)
    assert found.count("Gemm") + found.count("MatMul") == layers


def test_a_linear_layer_that_another_node_reads_is_not_merged():
    def forward(self, x):
        middle = self.first(x)
        return self.second(middle) + middle

    fired, _ = rewritten(Function(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4)), torch.randn(5, 4))
    assert not fired


@pytest.mark.parametrize("pattern", ["0", "1"])
def test_either_of_two_merged_layers_keeps_both_in_fp32(pattern):
    x = torch.randn(5, 4)
    model = exported(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), x, dynamo=True)
    converted = convert_precision(model, "fp16", [feeds_of(x)], keep_fp32=[pattern], rewrite=True)
    assert operators(converted.model) == ["Gemm"]
