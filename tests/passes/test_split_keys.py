"""Attention on very many keys: in parts where the queries are few, and with a sum that fits fp16."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from stagecast.graph.precision.convert import convert_precision
from stagecast.graph.precision.probe import RangeProbe
from tests.export.engines import runner_of
from tests.support import HAS_GPU, Function, exported, feeds_of, on_both

KEYS = 16_400
FORMS = {
    "fused": functional.scaled_dot_product_attention,
    "scaled logits": lambda query, key, value: (query @ key.transpose(-2, -1) / 4).softmax(-1) @ value,
}


def operands(heads=2, queries=5, keys=KEYS, head_size=16):
    """They are exact in fp16, so that the reference sees the same numbers."""
    return [torch.randn(1, heads, count, head_size).half().float() for count in (queries, keys, keys)]


def converted(function, inputs, precision="fp16", keep_fp32=(), **fields):
    model = exported(Function(lambda self, *inputs: function(*inputs)), *inputs, **fields)
    small = [each / 4 for each in inputs]  # large values that no layer made would be kept in fp32, as coordinates
    return convert_precision(model, precision, [feeds_of(*small)], keep_fp32, half_borders=["y0"], rewrite=True)


def computed(model, inputs, folder):
    if not HAS_GPU:
        return torch.from_numpy(RangeProbe(model, peaks=False).run(feeds_of(*inputs)).outputs["y0"]).float()
    feeds = {f"x{number}": tensor.cuda() for number, tensor in enumerate(inputs)}
    return runner_of(model, folder, *inputs)(feeds)["y0"].float().cpu()


def with_logits(kind):
    query, key, value = operands()
    if kind == "equal":
        query.zero_()
        key += 100  # their sum would overflow
    elif kind == "sharp":
        query *= 8
    elif kind == "one far above":
        key[:, :, 7777] = 32 * query[:, :, 0]
    elif kind in ("all high", "all low"):
        query[..., 0] = 2
        key[..., 0] = 64 if kind == "all high" else -64
    return query, key, value


@on_both
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["usual", "equal", "sharp", "one far above", "all high", "all low"])
def test_the_parts_give_the_whole_attention_whatever_the_logits(form, kind, tmp_path):
    result = converted(FORMS[form], operands())
    assert result.rewrites["split_keys"] == 1
    inputs = with_logits(kind)
    actual = computed(result.model, inputs, tmp_path)
    expected = FORMS[form](*inputs)
    assert (actual - expected).norm() / expected.norm() < 0.02


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"keys": 16_000}, {}),
        ({"keys": 16_411}, {}),  # a prime
        ({"heads": 17, "queries": 2}, {}),
        ({"head_size": 64}, {}),
        ({}, {"precision": "bf16"}),
        ({}, {"keep_fp32": ["*Softmax*"]}),
        ({}, {"onnx_dynamic_axes": {"x1": {2: "keys"}, "x2": {2: "keys"}}}),
    ],
)
def test_other_attentions_stay_whole(sizes, options):
    assert "split_keys" not in converted(FORMS["fused"], operands(**sizes), **options).rewrites


def test_a_masked_attention_stays_whole():
    assert "split_keys" not in converted(FORMS["fused"], [*operands(), torch.randn(5, KEYS)]).rewrites


def assert_even_attention_holds(forward, keys, mean, fires, folder, **fields):
    module = Function(forward, layer=nn.Linear(16, 16)).requires_grad_(False)
    module.layer.bias += mean
    query, key, value = operands(keys=keys)
    model = exported(module, query, key, value, **fields)
    result = convert_precision(model, "fp16", [feeds_of(query, key, value)], half_borders=["y0"], rewrite=True)
    assert result.rewrites["shrink_attended_values"] == fires
    inputs = [torch.zeros_like(query), key, value]
    torch.testing.assert_close(computed(result.model, inputs, folder), module(*inputs), atol=0, rtol=0.03)


@on_both
@pytest.mark.parametrize(
    ("keys", "mean", "is_dynamic", "fires"),
    [(1024, 8, False, 0), (1024, 128, False, 1), (1024, 128, True, 1), (16_000, 8, False, 1), (KEYS, 32, False, 1)],
)
def test_an_even_attention_does_not_overflow_although_calibration_saw_none(keys, mean, is_dynamic, fires, tmp_path):
    def forward(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, self.layer(value))

    axes = {"x1": {2: "keys"}, "x2": {2: "keys"}} if is_dynamic else {}
    assert_even_attention_holds(forward, keys, mean, fires, tmp_path, onnx_dynamic_axes=axes)


@on_both
@pytest.mark.parametrize("values_first", [False, True])
def test_an_even_attention_by_einsum_does_not_overflow_either(values_first, tmp_path):
    def forward(self, query, key, value):
        shares = torch.einsum("bhid,bhjd->bhij", query / 4, key).softmax(-1)
        if values_first:
            return torch.einsum("bhjd,bhij->bhid", self.layer(value), shares)
        return torch.einsum("bhij,bhjd->bhid", shares, self.layer(value))

    assert_even_attention_holds(forward, 1024, 128, 1, tmp_path)
