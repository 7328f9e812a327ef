import pytest
import torch
from torch import nn
from torch.nn import functional

from stagecast.graph.export.attention import count_attention
from stagecast.graph.export.exporter import export_stage
from stagecast.graph.passes.graph import import_graph
from stagecast.graph.precision.convert import convert_precision
from stagecast.graph.precision.probe import RangeProbe
from stagecast.model.config import Onnx
from tests.export.engines import built
from tests.support import Function, assert_computes, exported, feeds_of, operators, stage_of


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
    module, x = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), torch.randn(2, 5, 16)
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


def attending(mask_of):
    def forward(self, x):
        query, key, value = (part[:, None] for part in self.project(x).chunk(3, -1))
        return functional.scaled_dot_product_attention(query, key, value, mask_of(x))

    return Function(forward, project=nn.Linear(8, 48))


def hiding_nothing(x):
    """As `transformers` writes no mask while it is exported."""
    batch, tokens = x.shape[:2]
    return (torch.arange(tokens)[None, None, :, None] + 0 >= 0).expand(batch, 1, tokens, tokens)


@pytest.mark.parametrize("axes", [{}, {0: "batch", 1: "tokens"}])
def test_a_mask_that_hides_nothing_leaves_bare_attention_in_half_precision(axes):
    module, x = attending(hiding_nothing), torch.randn(2, 100, 8)
    module.project.bias.data[16:32] += 30  # as trained keys have, and no coordinate
    model, fired = export_stage(*stage_of(module, x, onnx_dynamic_axes={"x0": axes}), Onnx())
    assert_computes(model, module, x)
    assert fired["fuse_export_attention"] == 1
    assert "Where" not in operators(model)
    islands = convert_precision(model, "fp16", [feeds_of(x)]).islands
    assert not [reason for reason in islands if not reason.startswith("output")]


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("as_numbers", [True, False])
def test_a_row_that_sees_no_key_gives_zeros_and_the_softmax_is_half(tmp_path, as_numbers, dynamo):
    def mask_of(x):
        visible = x[:, None, None, :, 0] > 0
        return torch.where(visible, 0, -torch.inf) if as_numbers else visible

    module, x = attending(mask_of), torch.randn(2, 9, 8)
    x[0, :, 0] = -1
    model = exported(module, x, dynamo=dynamo)
    assert_computes(model, module, x)
    assert count_attention(import_graph(model)) == 1
    converted = convert_precision(model, "fp16", [feeds_of(x)])
    assert not any("Softmax" in names for names in converted.islands.values())
    (result,) = RangeProbe(converted.model).run(feeds_of(x)).outputs.values()
    torch.testing.assert_close(torch.from_numpy(result), module(x), atol=0.005, rtol=0)
    assert built(converted.model, tmp_path)


def in_shifted_windows(logits):
    """As Swin adds a position bias, and then a mask for each window."""
    biased = logits + torch.arange(5.0)
    return (biased.view(2, 2, 5, 5) + torch.eye(5).expand(2, 5, 5)).view(4, 5, 5)


@pytest.mark.parametrize("adjust", [in_shifted_windows, lambda logits: logits / 8 + torch.eye(5)])
def test_attention_that_a_model_writes_out_is_counted(adjust):
    module = Function(lambda _, x: adjust(x @ x.transpose(1, 2)).softmax(dim=-1) @ x)
    assert count_attention(import_graph(exported(module, torch.randn(4, 5, 8)))) == 1


def test_a_softmax_of_a_linear_layer_is_no_attention():
    module = Function(lambda self, x: self.gate(x).softmax(dim=-1) @ x, gate=torch.nn.Linear(8, 5))
    assert count_attention(import_graph(exported(module, torch.randn(4, 5, 8)))) == 0
