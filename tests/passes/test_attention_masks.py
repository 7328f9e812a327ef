"""Attention with an added mask, which TensorRT-RTX computes wrongly unless it is rewritten."""

import pytest
import torch
from torch.nn import functional

from tests.export.engines import for_tensorrt_rtx, runner_of
from tests.support import Function, assert_computes, operators


def by_einsum(query, key, value, mask):
    logits = torch.einsum("bhid,bhjd->bhij", query, key) + mask
    return torch.einsum("bhij,bhjd->bhid", logits.softmax(-1), value)


def on_three_axes(query, key, value, mask):
    logits = (query.flatten(0, 1) @ key.flatten(0, 1).transpose(-2, -1)).unflatten(0, query.shape[:2]) + mask
    return logits.flatten(0, 1).softmax(-1) @ value.flatten(0, 1)


FORMS = {
    "added": lambda query, key, value, mask: (query @ key.transpose(-2, -1) + mask).softmax(-1) @ value,
    "subtracted": lambda query, key, value, mask: (query @ key.transpose(-2, -1) - mask).softmax(-1) @ value,
    "fused": functional.scaled_dot_product_attention,
    "einsum": by_einsum,
    "three axes": on_three_axes,
}


def attention(form, heads, tokens, head_size, has_constant_mask=False):
    query, key, value = torch.randn(3, 6, heads, tokens, head_size)
    inputs = [query / head_size**0.5, key, value]
    mask = torch.randn(tokens, tokens)
    mask[:, 1] = torch.inf if form == "subtracted" else -torch.inf
    if has_constant_mask:
        return Function(lambda self, *inputs: FORMS[form](*inputs, mask)), inputs
    return Function(lambda self, *inputs: FORMS[form](*inputs)), [*inputs, mask]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("head_size", [32, 40])
def test_the_masked_logits_of_wide_heads_are_bounded(form, head_size, tmp_path):
    module, inputs = attention(form, 2, 5, head_size)
    model = for_tensorrt_rtx(module, inputs, tmp_path)
    assert operators(model).count("Max") == (head_size > 32 or form == "einsum")
    assert_computes(model, module, *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "head_size", "has_constant_mask", "is_dynamic", "precision"),
    [
        ("added", 128, False, True, "fp16"),
        ("added", 64, False, False, "bf16"),
        ("subtracted", 96, True, False, "fp16"),
        ("fused", 64, False, True, "fp16"),
        ("einsum", 48, True, False, "fp16"),
        ("three axes", 64, False, False, "fp16"),
    ],
)
def test_the_engine_of_a_large_masked_attention_is_right(
    form, head_size, has_constant_mask, is_dynamic, precision, tmp_path
):
    module, inputs = attention(form, 6, 904, head_size, has_constant_mask)
    axes = {"x0": {2: "tokens"}, "x1": {2: "tokens"}, "x2": {2: "tokens"}, "x3": {0: "tokens", 1: "tokens"}}
    model = for_tensorrt_rtx(module, inputs, tmp_path, precision, onnx_dynamic_axes=axes if is_dynamic else {})
    runner = runner_of(model, tmp_path, *inputs)
    feeds = {name: tensor.cuda() for name, tensor in zip(runner.signature.inputs, inputs, strict=True)}
    expected = module(*inputs)
    for _ in range(3):  # a repeated shape gets kernels of its own
        error = (runner(feeds)["y0"].cpu() - expected).norm() / expected.norm()
        assert error < {"fp16": 0.005, "bf16": 0.02}[precision]
