import pytest
import torch
from torch import nn

from stagecast.graph.precision.convert import convert_precision
from stagecast.graph.precision.probe import RangeProbe
from tests.support import Function, assert_computes, exported, feeds_of


def calling(attention, **options):
    return Function(
        lambda self, q, k: tuple(t for t in self.attention(q, k, k, **options) if t is not None), attention=attention
    )


@pytest.mark.parametrize(
    ("layer", "call"),
    [
        ({"batch_first": True}, {"need_weights": False}),
        ({"bias": False, "kdim": 6, "vdim": 6}, {}),
        (
            {},
            {
                "attn_mask": torch.eye(3, dtype=torch.bool),
                "key_padding_mask": torch.tensor([[False, False, False]] * 3),
            },
        ),
        ({}, {"attn_mask": torch.randn(6, 3, 3), "average_attn_weights": False}),
    ],
)
def test_the_rewritten_layer_computes_the_same(layer, call):
    attention = nn.MultiheadAttention(8, 2, **layer)
    for parameter in attention.parameters():
        parameter.data.normal_(std=0.3)
    inputs = torch.randn(3, 3, 8), torch.randn(3, 3, layer.get("kdim", 8))
    assert_computes(exported(module := calling(attention, **call), *inputs), module, *inputs)
    assert type(module.attention) is nn.MultiheadAttention


def test_a_transformer_layer_exports_a_bare_product_softmax_product():
    module, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 5, 8)
    model = exported(module, x, dynamo=True)
    assert_computes(model, module, x)
    writers = {output: node for node in model.graph.node for output in node.output}
    (softmax,) = (node for node in model.graph.node if node.op_type == "Softmax")
    assert writers[softmax.input[0]].op_type == "MatMul"
    assert [node.op_type for node in model.graph.node if softmax.output[0] in node.input] == ["MatMul"]


@pytest.mark.parametrize("fused", [True, False])
def test_large_logits_do_not_overflow(fused):
    module, x = calling(nn.MultiheadAttention(8, 2, batch_first=True), need_weights=False), 1000 * torch.randn(1, 9, 8)
    model = convert_precision(exported(module, x, x.clone(), fused=fused), "fp16", [feeds_of(x, x)]).model
    (result,) = RangeProbe(model).run(feeds_of(x, x)).outputs.values()
    torch.testing.assert_close(torch.from_numpy(result), module(x, x)[0], atol=2, rtol=0.01)
